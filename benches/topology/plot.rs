//! Draws each agent's times to first token, beside the summed time of all calls.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::report::{Agent, Report};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A label, a colour and a time.
type Bar = (&'static str, RGBColor, fn(&Agent) -> Option<f64>);

const FONT: &str = "sans-serif";
const WIDTH: u32 = 1200;

// These can be told apart without seeing red and green.
const GREY: RGBColor = RGBColor(110, 110, 110);
const ORANGE: RGBColor = RGBColor(230, 159, 0);
const NAVY: RGBColor = RGBColor(0, 114, 178);

const BARS: [Bar; 3] = [
    ("dense prefill", GREY, |agent| agent.dense_ttft_ms),
    ("exact prefix caching", ORANGE, |agent| Some(agent.exact_ttft_ms)),
    ("anchors, on reusing calls", NAVY, |agent| agent.reuse_ttft_ms),
];

/// The text of an SVG file.
pub fn draw(report: &Report) -> Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (WIDTH, 480)).into_drawing_area();
    area.fill(&WHITE)?;
    let (left, right) = area.split_horizontally(WIDTH / 2);
    agents(&left, report)?;
    sums(&right, report)?;
    area.present()?;
    drop((left, right, area));
    Ok(svg)
}

fn frame<'a, 'b>(area: &'a Area<'b>, title: &str) -> ChartBuilder<'a, 'b, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(area);
    builder.caption(title, (FONT, 22)).margin(16).x_label_area_size(48).y_label_area_size(72);
    builder
}

/// Ticks between whole numbers get no label.
fn whole(number: &f64) -> String {
    if number.fract() == 0.0 { number.to_string() } else { String::new() }
}

fn agents(area: &Area, Report { agents, config, .. }: &Report) -> Result<()> {
    let times = agents.iter().flat_map(|agent| BARS.iter().filter_map(|(_, _, time)| time(agent)));
    let highest = times.fold(0.0, f64::max);
    let mut chart = frame(area, &format!("Time to first token, {:?}", config.mode))
        .build_cartesian_2d(0.5..agents.len() as f64 + 0.5, 0.0..highest * 1.35)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).disable_x_mesh().label_style((FONT, 16)).x_label_formatter(&whole);
    mesh.y_label_formatter(&f64::to_string).x_desc("agent").y_desc("milliseconds").draw()?;
    for (place, (label, colour, time)) in [-0.39, -0.13, 0.13].into_iter().zip(BARS) {
        let bars = agents.iter().filter_map(|agent| {
            let left = agent.agent as f64 + 1.0 + place;
            Some(Rectangle::new([(left, 0.0), (left + 0.26, time(agent)?)], colour.filled()))
        });
        let key = move |(x, y)| Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour.filled());
        chart.draw_series(bars)?.label(label).legend(key);
    }
    chart.draw_series(agents.iter().filter_map(|agent| {
        let label = Text::new(format!("{:.0}x", agent.speedup?), (2, -16), (FONT, 14));
        Some(EmptyElement::at((agent.agent as f64 + 1.13, agent.reuse_ttft_ms?)) + label)
    }))?;
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 16));
    Ok(legend.background_style(WHITE).border_style(BLACK).draw()?)
}

fn sums(area: &Area, report: &Report) -> Result<()> {
    let highest = report.whole_ms.max(report.exact_whole_ms) / 1e3;
    let mut chart = frame(area, &format!("All calls and all costs: {:.2}x", report.whole_speedup))
        .build_cartesian_2d(0.0..report.config.samples as f64, 0.0..highest * 1.1)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).label_style((FONT, 16)).x_label_formatter(&whole);
    mesh.x_desc("samples").y_desc("seconds in all").draw()?;
    for (arm, label, colour) in [(1, "exact prefix caching", ORANGE), (0, "this run", NAVY)] {
        let points = (0..).zip(&report.sums).map(|(x, sums)| (f64::from(x), sums[arm] / 1e3));
        let style = colour.stroke_width(2);
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart.draw_series(LineSeries::new(points, style))?.label(label).legend(key);
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 16));
    Ok(legend.background_style(WHITE).border_style(BLACK).draw()?)
}
