//! Draws a histogram of the times to the first token: a row of bars for each run, on one axis.
//!
//! A few very slow requests would squeeze all others into one bar. So the axis ends soon behind the
//! 95th percentile, and a last bar stands for the rest.

use std::ops::Range;

use anyhow::Result;
use plotters::prelude::*;

use super::Report;
use super::plot::{self, Area, FONT};

const BINS: i32 = 40;
/// The tail's bar stands this many bins behind the last.
const GAP: i32 = 1;
/// The least height of a bar that is not empty, as a share of the highest.
const MIN_HEIGHT: f64 = 0.04;
const AXIS_HEIGHT: u32 = 44;
const MARGIN: u32 = 14;

pub fn draw(report: &Report, area: &Area<'_>) -> Result<()> {
    let runs = plot::sorted_ttfts(report);
    let span = plot::span(&runs, end_of_bulk);
    let area = area.margin(MARGIN, MARGIN, MARGIN, MARGIN);
    let area = area.titled("Histogram of the time to first token", (FONT, 20))?;
    let row_height = (area.dim_in_pixel().1 - AXIS_HEIGHT) / runs.len().max(1) as u32;
    let breaks = Vec::from_iter((1..runs.len() as u32).map(|row| row * row_height));
    let rows = area.split_by_breakpoints::<u32, _, _, _>([], breaks);

    for (index, ((run, times), row)) in runs.iter().zip(rows).enumerate() {
        let counts = counts(times, &span);
        let highest = counts.iter().copied().max().unwrap_or(1) as f64;
        let axis = span.start..edge(&span, BINS + GAP + 1);
        let axis = axis.log_scale().with_key_points(plot::ticks(&span));
        let mut chart = ChartBuilder::on(&row)
            .margin_top(26)
            .x_label_area_size(if index + 1 == runs.len() { AXIS_HEIGHT } else { 0 })
            .y_label_area_size(68)
            .build_cartesian_2d(axis, 0.0..highest)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .label_style((FONT, 15))
            .x_desc("ms (logarithmic)")
            .y_desc("requests")
            .y_labels(3)
            .x_label_formatter(&|ms| format!("{}", *ms as f32))
            .y_label_formatter(&|n| if n.fract() == 0.0 { format!("{n}") } else { String::new() })
            .draw()?;
        let bins = (0..BINS).chain([BINS + GAP]).zip(&counts).filter(|(_, count)| **count > 0);
        chart.draw_series(bins.map(|(bin, &count)| {
            let height = (count as f64).max(highest * MIN_HEIGHT);
            let corners = [(edge(&span, bin), 0.0), (edge(&span, bin + 1), height)];
            let mut bar = Rectangle::new(corners, plot::colour(run).filled());
            bar.set_margin(0, 0, 0, 1);
            bar
        }))?;

        let slowest = times[times.len() - 1];
        let label = match counts[BINS as usize] {
            0 => run.label.into(),
            tail => format!("{}; the last bar has {tail} more, up to {slowest:.0} ms", run.label),
        };
        row.draw_text(&label, &(FONT, 15).into(), (72, 10))?;
    }
    Ok(())
}

/// Where sorted times end, without a long tail.
fn end_of_bulk(times: &[f64]) -> f64 {
    let last = times.len() - 1;
    let limit = 2.0 * times[last * 95 / 100];
    times[times.partition_point(|time| *time <= limit) - 1]
}

/// Where a bin begins. All are equally wide on the axis.
fn edge(span: &Range<f64>, bin: i32) -> f64 {
    span.start * (span.end / span.start).powf(f64::from(bin) / f64::from(BINS))
}

/// How many of the sorted times lie in each bin, and then behind the last.
fn counts(times: &[f64], span: &Range<f64>) -> Vec<usize> {
    let below = |bin| times.partition_point(|time| *time < edge(span, bin));
    (0..BINS).map(|bin| below(bin + 1) - below(bin)).chain([times.len() - below(BINS)]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_tail_gets_one_bar_and_leaves_the_others_to_the_bulk() {
        let bulk = (0..200).map(|step| 10.0 + f64::from(step) / 20.0);
        let times = Vec::from_iter(bulk.chain([900.0, 5_000.0, 600_000.0]));
        let counts = counts(&times, &(10.0 / 1.2..end_of_bulk(&times) * 1.2));
        assert_eq!((counts.iter().sum::<usize>(), counts[BINS as usize]), (203, 3));
        assert!(counts.iter().filter(|count| **count > 0).count() > 25, "{counts:?}");
    }

    #[test]
    fn many_slow_requests_are_no_tail() {
        assert_eq!(end_of_bulk(&[[10.0; 90].as_slice(), &[900.0; 10]].concat()), 900.0);
        assert_eq!(end_of_bulk(&[7.0]), 7.0);
    }
}
