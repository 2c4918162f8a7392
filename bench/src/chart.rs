//! The results as SVG.

use anyhow::{Context, Result};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::{Report, number};
use crate::workload::{QUANTILE_METRICS, QUANTILES};

/// In pixels.
const WIDTH: i32 = 760;
const ROW: i32 = 22;
const LABELS: i32 = 150;
const LONGEST_BAR: f64 = 520.0;

const FONT: &str = "sans-serif";
const SENIC: RGBColor = RGBColor(0, 114, 178);
const OTHER: RGBColor = RGBColor(170, 170, 170);

/// A bar for each median, and a line from its least round to its greatest.
pub(crate) fn bars(report: &Report) -> Result<String> {
    let (tables, mut svg) = (report.tables(), String::new());
    let rows: usize = tables.iter().map(|table| table.len() + 2).sum();
    {
        let canvas =
            SVGBackend::with_string(&mut svg, (WIDTH as u32, (rows as u32 + 2) * ROW as u32))
                .into_drawing_area();
        canvas.fill(&WHITE)?;
        let text = |words: &str, size, place, side| {
            let style = TextStyle::from((FONT, size)).pos(Pos::new(side, VPos::Center));
            canvas.draw_text(words, &style, place)
        };
        let mut y = ROW;
        text(&report.title(), 14, (10, y), HPos::Left)?;
        for table in tables {
            y += 2 * ROW;
            text(&table[0].heading(), 18, (10, y), HPos::Left)?;
            let greatest = table.iter().map(|figure| figure.max).fold(f64::MIN_POSITIVE, f64::max);
            let x = |value: f64| LABELS + (value / greatest * LONGEST_BAR) as i32;
            for figure in table {
                y += ROW;
                let colour = if figure.system.starts_with("senic") { SENIC } else { OTHER };
                canvas.draw(&Rectangle::new(
                    [(LABELS, y - 8), (x(figure.median), y + 8)],
                    colour.filled(),
                ))?;
                canvas.draw(&PathElement::new([(x(figure.min), y), (x(figure.max), y)], BLACK))?;
                text(&figure.system, 15, (LABELS - 8, y), HPos::Right)?;
                text(&number(figure.median), 15, (x(figure.max) + 6, y), HPos::Left)?;
            }
        }
        canvas.present()?;
    }
    Ok(svg)
}

/// A line for each system, with each further nine at the same distance.
pub(crate) fn percentiles(report: &Report) -> Result<String> {
    let table = report.tables().into_iter().find(|table| table[0].scenario == "latency");
    let table = table.context("--percentiles needs the `latency` scenario")?;
    let nines = QUANTILES.map(|quantile| -(1.0 - quantile).log10());
    let curve =
        |figure| QUANTILE_METRICS.map(|metric| report.beside(figure, metric).unwrap_or(f64::NAN));
    let curves = Vec::from_iter(table.iter().copied().map(curve));
    let extreme = |pick| curves.as_flattened().iter().copied().fold(f64::NAN, pick);
    let (times, mut svg) =
        (extreme(f64::min as fn(_, _) -> _) / 1.5..extreme(f64::max) * 1.5, String::new());
    {
        let canvas = SVGBackend::with_string(&mut svg, (WIDTH as u32, 480)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&canvas)
            .caption(format!("Round trip of {}: {}", table[0].case, report.title()), (FONT, 16))
            .margin(20)
            .set_left_and_bottom_label_area_size(50)
            .build_cartesian_2d(0.0..4.05, times.log_scale())?;
        let percent =
            |nines: &f64| format!("{}", (1e4 - 1e4 * 10_f64.powf(-nines)).round() / 100.0);
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(5)
            .x_max_light_lines(0)
            .x_label_formatter(&percent)
            .y_label_formatter(&|time| format!("{time:.0}"));
        mesh.x_desc("percentile").y_desc("µs").label_style((FONT, 15)).draw()?;
        for (place, (figure, curve)) in table.iter().zip(&curves).enumerate() {
            let style = Palette99::pick(place).stroke_width(2);
            let line = chart.draw_series(LineSeries::new(nines.into_iter().zip(*curve), style))?;
            line.label(&figure.system)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .background_style(WHITE)
            .label_font((FONT, 15))
            .draw()?;
        canvas.present()?;
    }
    Ok(svg)
}
