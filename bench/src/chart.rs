//! Draws the results as SVG charts.

use anyhow::{Context, Result};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::{Report, number};
use crate::workload::{QUANTILE_METRICS, QUANTILES};

/// The width of a chart. This and the next three lengths are in pixels.
const WIDTH: i32 = 760;
const ROW_HEIGHT: i32 = 22;
const LABEL_WIDTH: i32 = 150;
const LONGEST_BAR: f64 = 520.0;

const FONT: &str = "sans-serif";
const SENIC_COLOUR: RGBColor = RGBColor(0, 114, 178);
const OTHER_COLOUR: RGBColor = RGBColor(170, 170, 170);

/// Draws a bar for each measurement's median, with a line from its lowest round to its highest.
pub(crate) fn bars(report: &Report) -> Result<String> {
    let (tables, mut svg) = (report.tables(), String::new());
    let rows: usize = tables.iter().map(|table| table.len() + 2).sum();
    {
        let canvas = SVGBackend::with_string(
            &mut svg,
            (WIDTH as u32, (rows as u32 + 2) * ROW_HEIGHT as u32),
        )
        .into_drawing_area();
        canvas.fill(&WHITE)?;
        let text = |words: &str, size, position, side| {
            let style = TextStyle::from((FONT, size)).pos(Pos::new(side, VPos::Center));
            canvas.draw_text(words, &style, position)
        };
        let mut y = ROW_HEIGHT;
        text(&report.title(), 14, (10, y), HPos::Left)?;
        for table in tables {
            y += 2 * ROW_HEIGHT;
            text(&table[0].heading(), 18, (10, y), HPos::Left)?;
            let greatest =
                table.iter().map(|measurement| measurement.max).fold(f64::MIN_POSITIVE, f64::max);
            let x = |value: f64| LABEL_WIDTH + (value / greatest * LONGEST_BAR) as i32;
            for measurement in table {
                y += ROW_HEIGHT;
                let colour = if measurement.system.starts_with("senic") {
                    SENIC_COLOUR
                } else {
                    OTHER_COLOUR
                };
                canvas.draw(&Rectangle::new(
                    [(LABEL_WIDTH, y - 8), (x(measurement.median), y + 8)],
                    colour.filled(),
                ))?;
                canvas.draw(&PathElement::new(
                    [(x(measurement.min), y), (x(measurement.max), y)],
                    BLACK,
                ))?;
                text(&measurement.system, 15, (LABEL_WIDTH - 8, y), HPos::Right)?;
                text(&number(measurement.median), 15, (x(measurement.max) + 6, y), HPos::Left)?;
            }
        }
        canvas.present()?;
    }
    Ok(svg)
}

/// Plots round-trip time against percentile for the first `latency` case, with a line for each
/// system. The x axis counts nines, so 90%, 99% and 99.9% are evenly spaced.
pub(crate) fn percentiles(report: &Report) -> Result<String> {
    let table = report.tables().into_iter().find(|table| table[0].scenario == "latency");
    let table = table.context("--percentiles needs the `latency` scenario")?;
    let nines = QUANTILES.map(|quantile| -(1.0 - quantile).log10());
    let curve = |measurement| {
        QUANTILE_METRICS
            .map(|metric| report.related_median(measurement, metric).unwrap_or(f64::NAN))
    };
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
        for (index, (measurement, curve)) in table.iter().zip(&curves).enumerate() {
            let style = Palette99::pick(index).stroke_width(2);
            let line = chart.draw_series(LineSeries::new(nines.into_iter().zip(*curve), style))?;
            line.label(&measurement.system)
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
