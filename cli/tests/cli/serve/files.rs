//! The files in `--out`.

use std::collections::HashMap;
use std::fs;

use serde_json::{Value, json};

use super::mock::{Mock, refusal, reply};
use super::{SHORT, bench, write_chats};
use crate::sandbox::{Sandbox, finish};

#[test]
fn no_slices_overlap_on_a_track_of_the_trace() {
    let sandbox = Sandbox::new();
    // Five are open at once, again and again.
    let mock = Mock::new(|call, mock| {
        mock.wait_for((call.number + 1).next_multiple_of(5));
        reply()
    });
    let options = format!("{SHORT} --requests 20 --concurrency 5 --out a/b --plot plot.svg");
    finish(&mut bench(&sandbox, &mock, &options)).exits(0);
    assert!(fs::read_to_string(sandbox.path("plot.svg")).unwrap().contains("<polyline"));

    let trace: Value = serde_json::from_str(&sandbox.shell("cat a/b/chrome_trace.json")).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let mut ends = HashMap::new();
    for slice in events.iter().filter(|event| event["ph"] == "X") {
        let [track, start, length] = ["tid", "ts", "dur"].map(|it| slice[it].as_u64().unwrap());
        assert!(ends.insert(track, start + length).is_none_or(|end| end <= start), "{slice}");
    }
    assert_eq!(events.iter().filter(|event| event["name"] == "prefill").count(), 20);
}

#[test]
fn text_from_a_data_set_or_a_server_stays_text() {
    const TEXT: &str = "=SUM(1,2)\n\"x\" </script><b id=injected>\u{1b}[2J and some more words";
    let sandbox = Sandbox::new();
    write_chats(&sandbox, &[&[TEXT]]);
    let mock = Mock::new(|call, _| match call.number {
        0 => reply(),
        _ => refusal(500, &json!({ "error": TEXT })),
    });
    let options = "--dataset chats.json --requests 2 --arrivals static --concurrency 1 --out out";
    let mut command = sandbox.kvkeep(&format!("bench serve --url {} {options}", mock.url));
    let table = finish(&mut command).exits(0).stdout;
    assert_eq!(mock.calls()[0].body["messages"][0]["content"], TEXT);
    assert!(table.contains("id=injected") && !table.contains('\u{1b}'), "{table}");

    let page = sandbox.shell("cat out/report.html");
    assert!(page.contains("&lt;b id=injected&gt;") && !page.contains("<b id"), "{page}");
    assert_eq!(page.matches("</script>").count(), 2);
    assert!(!page.contains("src=") && !page.contains("href="));

    let csv = sandbox.shell("cat out/requests.csv");
    let rows = Vec::from_iter(csv.lines());
    assert_eq!(rows.len(), 3);
    assert!(rows[1].contains(r#","'=SUM(1,2) ""x"" </script>"#), "{csv}");

    let report: Value = serde_json::from_str(&sandbox.shell("cat out/results.json")).unwrap();
    let mut columns = Vec::from_iter(rows[0].split(',').skip(1));
    columns.sort_unstable();
    assert_eq!(Vec::from_iter(report["requests"][0].as_object().unwrap().keys()), columns);
}
