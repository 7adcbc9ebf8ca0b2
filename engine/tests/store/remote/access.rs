//! Passwords, users, databases and TLS.

use kvkeep_engine::config::RemoteConfig;
use kvkeep_engine::remote_tier::examine;
use kvkeep_tests::{Proxy, Valkey};

use super::{Host, checkpoint, settings};
use crate::support::prefix;

#[track_caller]
fn assert_shares(settings: &RemoteConfig) {
    let [writer, reader] = [(); 2].map(|()| Host::with(settings.clone(), |_| ()));
    let prompt = prefix(0..3000);
    writer.save_checkpoint(&checkpoint(&prompt, 2000, 3 << 20));
    writer.share(&prompt);
    assert_eq!((reader.fetch(&prompt), reader.latest(&prompt)), (3000, Some((2000, "remote"))));
}

#[track_caller]
fn assert_refused(settings: &RemoteConfig, why: &str) {
    let error = examine(settings).unwrap_err().to_string();
    assert!(error.contains(why) && !error.contains("hunter2"), "{error}");
    assert_eq!(Host::with(settings.clone(), |_| ()).fetch(&prefix(0..3000)), 0);
}

#[test]
fn a_password_lets_a_host_in_and_a_database_keeps_it_apart() {
    let valkey = Valkey::start("--requirepass p@/w");
    let at =
        |login: &str, rest: &str| settings(&format!("valkey://{login}{}{rest}", valkey.address()));
    assert_shares(&at(":p%40%2Fw@", "/3"));
    assert_eq!(Host::with(at("default:p%40%2Fw@", ""), |_| ()).fetch(&prefix(0..3000)), 0);
    assert_refused(&at(":hunter2@", "/3"), "wrong user or password");
    assert_refused(&at("", ""), "wants a password");
    assert_refused(&at(":p%40%2Fw@", "/99"), "out of range");
}

#[test]
fn a_user_needs_only_the_documented_commands_and_may_be_one_who_only_reads() {
    let valkey = Valkey::start("");
    let rights = "+get +getrange +set +pexpire +unlink +wait +ping +select +cluster|slots +asking";
    valkey.ask::<()>(&format!("ACL SETUSER host on >a ~kvkeep:* {rights}"));
    valkey.ask::<()>("ACL SETUSER guest on >b ~kvkeep:* +get +getrange");
    valkey.ask::<()>("ACL SETUSER nobody on >hunter2 +ping");
    let as_user = |login: &str| settings(&format!("redis://{login}@{}", valkey.address()));
    assert_shares(&as_user("host:a"));
    let guest = Host::with(as_user("guest:b"), |_| ());
    guest.share(&prefix(0..4000));
    assert_eq!(guest.fetch(&prefix(0..4000)), 3000);
    assert_refused(&as_user("nobody:hunter2"), "NOPERM");
}

#[test]
fn tls_needs_a_certificate_from_a_trusted_authority_for_the_name_in_the_url() {
    let (valkey, address) = Valkey::with_tls("--requirepass pw");
    let (other, _) = Valkey::with_tls("");
    let trusting = |ca: &Valkey, url: String| RemoteConfig { ca: Some(ca.ca()), ..settings(&url) };
    assert_shares(&trusting(&valkey, format!("rediss://:pw@{address}")));
    let port = Proxy::to(address);
    assert_shares(&trusting(&valkey, format!("valkeys://:pw@localhost:{}/1", port.port())));

    assert_refused(
        &trusting(&valkey, format!("rediss://:pw@127.0.0.1:{}", port.port())),
        "certificate",
    );
    assert_refused(&trusting(&other, format!("rediss://:pw@{address}")), "certificate");
    assert_refused(&settings(&format!("rediss://:pw@{address}")), "certificate");
}
