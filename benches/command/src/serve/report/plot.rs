//! Draws the times to the first token, and the tokens computed, as SVG.

use std::io::Write;
use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Report, Run, histogram};

pub const FONT: &str = "sans-serif";
/// The size of one chart.
const PANEL: (u32, u32) = (540, 360);
/// The most steps of a curve, however many requests it stands for.
const CURVE_STEPS: usize = 500;
const LINE_HEIGHT: u32 = 20;

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// Draws one chart.
pub type Panel = fn(&Report, &Area<'_>) -> Result<()>;

/// The file of `--plot`. It is seen alone, so it says what was measured.
pub fn write(report: &Report, out: &mut dyn Write) -> Result<()> {
    let second = if has_tokens(report) { tokens } else { histogram::draw };
    Ok(out.write_all(draw(report, &[cumulative, second], &report.config.subject())?.as_bytes())?)
}

/// Charts side by side, above the lines of a caption.
pub fn draw(report: &Report, panels: &[Panel], caption: &[String]) -> Result<String> {
    let mut svg = String::new();
    let size = (PANEL.0 * panels.len() as u32, PANEL.1 + LINE_HEIGHT * caption.len() as u32);
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    area.fill(&WHITE)?;
    let (charts, below) = area.split_vertically(PANEL.1);
    for (panel, area) in panels.iter().zip(charts.split_evenly((1, panels.len()))) {
        panel(report, &area)?;
    }
    for (line, top) in caption.iter().zip((0..).step_by(LINE_HEIGHT as usize)) {
        below.draw_text(line, &(FONT, 15).into(), (14, top))?;
    }
    area.present()?;
    drop((area, charts, below));
    Ok(svg)
}

pub fn has_tokens(report: &Report) -> bool {
    report.runs.iter().any(|run| run.summary.tokens_computed.is_some())
}

/// The share of requests that had their first token within each time.
pub fn cumulative(report: &Report, area: &Area<'_>) -> Result<()> {
    let runs = sorted_ttfts(report);
    let span = span(&runs, |times| times[times.len() - 1]);
    let axis = span.clone().log_scale().with_key_points(ticks(&span));
    let mut chart = builder(area, "Time to first token").build_cartesian_2d(axis, 0.0..1.02)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .x_desc("ms (logarithmic)")
        .y_desc("share of requests within it")
        .y_labels(6)
        .x_label_formatter(&|ms| format!("{}", *ms as f32))
        .y_label_formatter(&|share| format!("{:.0}%", share * 100.0))
        .draw()?;
    for (run, times) in &runs {
        let style = colour(run).stroke_width(2);
        chart
            .draw_series(LineSeries::new(curve(times, span.start), style))?
            .label(run.label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    if report.runs.len() > 1 {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::LowerRight).label_font((FONT, 15));
        legend.background_style(WHITE.mix(0.8)).draw()?;
    }
    Ok(())
}

/// Steps up from `start` through sorted times.
fn curve(times: &[f64], start: f64) -> Vec<(f64, f64)> {
    let count = times.len();
    let mut points = vec![(start, 0.0)];
    let mut seen = 0;
    for step in times.chunks(count.div_ceil(CURVE_STEPS)) {
        let time = step[step.len() - 1];
        points.push((time, seen as f64 / count as f64));
        seen += step.len();
        points.push((time, seen as f64 / count as f64));
    }
    points
}

/// A bar for the prompt tokens that each run computed, and one for an ideal cache.
pub fn tokens(report: &Report, area: &Area<'_>) -> Result<()> {
    let bar = |run: &Run| Some((run.label, run.summary.tokens_computed?, colour(run)));
    let mut bars = Vec::from_iter(report.runs.iter().rev().filter_map(bar));
    let ideal = report.runs.first().and_then(|run| run.summary.tokens_ideal);
    bars.extend(ideal.map(|tokens| ("ideal cache", tokens, RGBColor(0, 158, 115))));
    let highest = bars.iter().map(|(_, tokens, _)| *tokens).max().unwrap_or(0).max(1) as f64;

    let places = (-0.5..bars.len() as f64 - 0.5, 0.0..highest * 1.12);
    let mut chart =
        builder(area, "Prompt tokens computed").build_cartesian_2d(places.0, places.1)?;
    let name = |x: &f64| bars.get(*x as usize).filter(|_| x.fract() == 0.0).map_or("", |it| it.0);
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .x_labels(bars.len() + 1)
        .y_labels(6)
        .x_label_formatter(&|x| name(x).into())
        .y_label_formatter(&|tokens| format!("{tokens:.0}"))
        .draw()?;
    let above = Pos::new(HPos::Center, VPos::Bottom);
    for (x, &(_, tokens, colour)) in (0..).map(f64::from).zip(&bars) {
        let y = tokens as f64;
        let font = TextStyle::from((FONT, 15)).pos(above);
        chart.draw_series([Rectangle::new([(x - 0.35, 0.0), (x + 0.35, y)], colour.filled())])?;
        chart.draw_series([Text::new(tokens.to_string(), (x, y + highest * 0.01), font)])?;
    }
    Ok(())
}

fn builder<'a, 'b, 'c>(area: &'a Area<'c>, title: &str) -> ChartBuilder<'a, 'b, SVGBackend<'c>> {
    let mut builder = ChartBuilder::on(area);
    builder.caption(title, (FONT, 20)).margin(14).x_label_area_size(44).y_label_area_size(68);
    builder
}

/// Each run that has a reply, with its times. A logarithmic axis has no room for 0.
pub fn sorted_ttfts(report: &Report) -> Vec<(&Run, Vec<f64>)> {
    let runs = report.runs.iter().map(|run| {
        let times = run.completed().filter_map(|record| Some(record.ttft_ms?.max(0.001)));
        let mut times = Vec::from_iter(times);
        times.sort_unstable_by(f64::total_cmp);
        (run, times)
    });
    runs.filter(|(_, times)| !times.is_empty()).collect()
}

/// An axis from the shortest time of all runs to the highest of their ends, with a margin.
pub fn span(runs: &[(&Run, Vec<f64>)], end: impl Fn(&[f64]) -> f64) -> Range<f64> {
    let least = runs.iter().map(|(_, times)| times[0]).reduce(f64::min).unwrap_or(1.0);
    let most = runs.iter().map(|(_, times)| end(times)).fold(least, f64::max);
    least / 1.2..most * 1.2
}

/// Round numbers within `span`: the finer, the narrower it is.
pub fn ticks(span: &Range<f64>) -> Vec<f64> {
    let digits: &[f64] = match span.end / span.start {
        ..4.0 => &[1.0, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0],
        ..300.0 => &[1.0, 2.0, 5.0],
        _ => &[1.0],
    };
    let ticks = (-3..10).flat_map(|power| digits.iter().map(move |it| it * 10f64.powi(power)));
    ticks.filter(|tick| span.contains(tick)).collect()
}

pub fn colour(run: &Run) -> RGBColor {
    let [red, green, blue] = run.colour();
    RGBColor(red, green, blue)
}
