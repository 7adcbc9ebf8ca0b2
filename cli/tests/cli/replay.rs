//! `kvkeep bench replay`.

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;

/// With room for three blocks, LRU hits 1, 1, 1 and 2 of the last four, and the optimum 1, 1, 2, 2.
const REQUESTS: [&str; 5] = ["1, 2", "1, 3", "1, 4", "1, 2", "1, 4"];

fn lines() -> [String; 5] {
    REQUESTS.map(|ids| format!(r#"{{"timestamp": 0, "input_length": 9, "hash_ids": [{ids}]}}"#))
}

/// Returns the plot too.
fn replay(trace: &str, options: &str) -> (Output, String) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("trace"), trace).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvkeep"));
    command.current_dir(&dir).args(["bench", "replay", "trace", "--plot", "plot.svg"]);
    let output = command.args(options.split(' ')).output().unwrap();
    (output, fs::read_to_string(dir.path().join("plot.svg")).unwrap_or_default())
}

fn json(trace: &str, options: &str) -> Value {
    serde_json::from_slice(&replay(trace, &format!("--json {options}")).0.stdout).unwrap()
}

#[test]
fn one_capacity_has_one_hit_ratio_whatever_ends_the_lines() {
    for trace in [lines().join("\n"), format!("\u{feff}{}\r\n \r\n", lines().join("\r\n\r\n"))] {
        let ratio = |options| json(&trace, options)["hit_ratio"].as_f64();
        assert_eq!(ratio("--capacity-blocks 3 --policy lru"), Some(0.5));
        assert_eq!(ratio("--capacity-blocks 3 --policy optimum"), Some(0.6));
        assert_eq!(ratio("--capacity-blocks 4"), Some(0.6));
        assert_eq!(ratio("--capacity-blocks 3,4"), None);
    }
}

#[test]
fn the_table_and_the_plot_show_all_three_policies() {
    let (output, plot) = replay(&lines().join("\n"), "--capacity-blocks 4,1");
    let table = String::from_utf8(output.stdout).unwrap().replace(' ', "");
    assert!(table.contains("|1|0.4000|0.4000|0.4000|1.00x|\n|4|0.6000|"), "{table}");
    assert!(["<svg", "LRU", "kvkeep", "optimum"].iter().all(|text| plot.contains(text)));
}

#[test]
fn a_bad_line_is_reported_with_its_number() {
    for bad in ["{", "{}", "[0, 1, 1, [1]]", r#"{"hash_ids": [1, "a"]}"#] {
        let (output, _) = replay(&format!("{}\n\n{bad}\n", lines()[0]), "--capacity-blocks 3");
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && message.contains("trace, line 3: "),
            "{message}"
        );
    }
    assert_eq!(replay("\n", "--capacity-blocks 3").0.status.code(), Some(1));
    assert_eq!(replay(&lines()[0], "--capacity-blocks 0").0.status.code(), Some(2));
}
