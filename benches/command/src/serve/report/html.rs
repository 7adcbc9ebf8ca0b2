//! `report.html`: one page that needs no other file and no network.

use std::io::Write;

use anyhow::Result;

use super::plot::{self, Panel};
use super::table::Rows;
use super::{Report, histogram};

const STYLE: &str = include_str!("page.css");
const TIMELINE: &str = include_str!("timeline.js");

pub fn write(report: &Report, out: &mut dyn Write) -> Result<()> {
    let config = &report.config;
    let subject = config.subject().map(|line| escape(&line)).join("<br>");
    let workload = escape(&config.workload);
    let remarks = report.remarks().into_iter().map(|line| format!("<li>{}</li>", escape(&line)));
    let remarks: String = remarks.collect();
    let tables = report.tables().map(table).concat();

    let mut panels: Vec<Panel> = vec![plot::cumulative, histogram::draw];
    panels.extend(plot::has_tokens(report).then_some(plot::tokens as Panel));
    let charts = panels.into_iter().map(|panel| plot::draw(report, &[panel], &[]));
    let charts = charts.collect::<Result<String>>()?;
    let colours = Vec::from_iter(report.runs.iter().map(|run| run.colour()));
    // Inside a script, only a `<` can end the element.
    let runs = serde_json::to_string(&(&report.runs, colours))?.replace('<', "\\u003c");

    Ok(write!(
        out,
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>kvkeep bench serve</title>
<style>{STYLE}</style>
<h1>kvkeep bench serve</h1>
<p>{subject}<br>{workload}</p>
<ul>{remarks}</ul>
<div class="row">{charts}</div>
<div class="row">{tables}</div>
<h2>Timeline</h2>
<p>A row for each request, in order of arrival. Drag to zoom in, and point at a row for its figures.
<button id="reset">Show all</button></p>
<div id="timelines"></div>
<div id="tip" hidden></div>
<noscript>The timeline needs JavaScript.</noscript>
<script id="runs" type="application/json">{runs}</script>
<script>{TIMELINE}</script>
</html>
"#
    )?)
}

fn table(rows: Rows) -> String {
    let rows = rows.iter().enumerate().map(|(index, cells)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells = cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell)));
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    });
    format!("<table>\n{}</table>\n", rows.collect::<String>())
}

/// For the text between tags.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
