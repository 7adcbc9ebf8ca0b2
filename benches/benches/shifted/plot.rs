//! Draws quality against the share of tokens that were computed, in a panel for each edit.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;

use crate::methods::{Method, Score, percent};
use crate::prompts::EDITS;

const FONT: &str = "sans-serif";
/// These can be told apart without seeing red and green.
const OURS: RGBColor = RGBColor(0, 114, 178);
const UNTURNED: RGBColor = RGBColor(213, 94, 0);
const STOCK: RGBColor = RGBColor(110, 110, 110);
/// Both axes are logarithmic, so smaller values are drawn at these.
const LEAST_PERCENT: f64 = 0.02;
const LEAST_DIVERGENCE: f64 = 1e-4;

pub fn draw(path: &Path, scores: &[Vec<(Method, Score)>]) -> Result<(), Box<dyn Error>> {
    let area = SVGBackend::new(path, (1080, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    for ((panel, edit), scores) in area.split_evenly((1, 3)).iter().zip(EDITS).zip(scores) {
        let mut chart = ChartBuilder::on(panel)
            .caption(edit, (FONT, 20))
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d((0.015..130.0).log_scale(), (7e-5..10.0).log_scale())?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).label_style((FONT, 14));
        mesh.x_label_formatter(&|percent| format!("{percent}%")).x_desc("tokens computed");
        mesh.y_desc("mean KL divergence").draw()?;

        let target = GREEN.mix(0.12).filled();
        chart
            .draw_series([Rectangle::new([(0.015, 7e-5), (10.0, 0.02)], target)])?
            .label("target")
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 10, y + 5)], target));
        let points = |is_chosen: fn(Method) -> bool| {
            let chosen = scores.iter().filter(move |(method, _)| is_chosen(*method));
            chosen.map(|(_, score)| {
                let share = percent(score.computed).max(LEAST_PERCENT);
                (share, score.mean_divergence().max(LEAST_DIVERGENCE))
            })
        };
        let series = [
            ("no rotation", UNTURNED, points(|it| it == Method::Unturned)),
            ("--cache-reuse", STOCK, points(|it| it == Method::CacheReuse)),
            ("kvkeep (ring: default)", OURS, points(|it| matches!(it, Method::Shifted { .. }))),
        ];
        for (label, colour, points) in series {
            chart
                .draw_series(
                    LineSeries::new(points, colour.filled().stroke_width(2)).point_size(4),
                )?
                .label(label)
                .legend(move |(x, y)| Circle::new((x + 5, y), 4, colour.filled()));
        }
        let ring = |point| Circle::new(point, 9, OURS.stroke_width(2));
        chart.draw_series(points(|it| it == Method::DEFAULT).map(ring))?;
        if edit == EDITS[0] {
            let mut legend = chart.configure_series_labels();
            legend.position(SeriesLabelPosition::UpperRight).label_font((FONT, 14));
            legend.background_style(WHITE).border_style(BLACK).draw()?;
        }
    }
    Ok(area.present()?)
}
