//! Draws the added delay against damage, with a panel for each link, on logarithmic axes.

use std::fs;
use std::path::PathBuf;

use rekindle_e2e::project_root;

/// Percent of damage, then seconds for each of [`LINES`].
pub type Point = [f64; 4];

const LINES: [(&str, &str); 3] = [
    ("Rekindle", "#c2410c"),
    ("without a boot profile", "#0369a1"),
    ("download and gunzip", "#525252"),
];
const PANELS: [(&str, &str); 2] = [("fast", "1 Gbit/s, 0.25 ms"), ("slow", "100 Mbit/s, 5.5 ms")];
const TICKS: [(f64, &str); 6] = [
    (0.01, "10 ms"),
    (0.1, "100 ms"),
    (1.0, "1 s"),
    (10.0, "10 s"),
    (100.0, "100 s"),
    (1000.0, "1000 s"),
];

/// Keeps a link's points, and draws them with the last ones of the other link.
pub fn update(link: &str, points: &[Point]) -> PathBuf {
    let folder = project_root().join("target/bench");
    let file = |link: &str| folder.join(format!("delay-{link}.json"));
    fs::write(file(link), serde_json::to_vec(points).unwrap()).unwrap();
    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 370" font-family="sans-serif" font-size="13">"#.to_owned(),
        r#"<rect width="760" height="370" fill="white"/>"#.to_owned(),
        text(380.0, 20.0, "middle", "black", "Delay added to a Debian boot from a damaged image of 10 GiB"),
    ];
    for (left, (link, title)) in [70.0, 440.0].into_iter().zip(PANELS) {
        let points = fs::read(file(link)).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let points: Vec<Point> = points.unwrap_or_default();
        panel(&mut parts, left, title, &points);
    }
    for (x, (name, colour)) in [170.0, 350.0, 570.0].into_iter().zip(LINES) {
        parts.push(text(x, 358.0, "middle", colour, &format!("● {name}")));
    }
    let path = folder.join("delay.svg");
    fs::write(&path, parts.join("\n") + "\n</svg>\n").unwrap();
    path
}

fn panel(parts: &mut Vec<String>, left: f64, title: &str, points: &[Point]) {
    let x = |percent: f64| left + 25.0 + percent.log10() * 120.0;
    let y = |seconds: f64| 305.0 - (seconds.clamp(0.01, 1000.0).log10() + 2.0) * 50.0;
    parts.push(text(left + 145.0, 44.0, "middle", "black", title));
    for (seconds, label) in TICKS {
        parts.push(format!(r##"<path d="M{left} {:.1}h290" stroke="#ddd"/>"##, y(seconds)));
        parts.push(text(left - 6.0, y(seconds) + 4.0, "end", "black", label));
    }
    for [percent, ..] in points {
        parts.push(text(x(*percent), 325.0, "middle", "black", &format!("{percent}% damage")));
    }
    for (line, (_, colour)) in LINES.iter().enumerate() {
        let places = Vec::from_iter(points.iter().map(|point| (x(point[0]), y(point[line + 1]))));
        let path = Vec::from_iter(places.iter().map(|(x, y)| format!("{x:.1},{y:.1}"))).join(" ");
        parts.push(format!(
            r#"<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        ));
        let dot = |(x, y): &(f64, f64)| {
            format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{colour}"/>"#)
        };
        parts.extend(places.iter().map(dot));
    }
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
}
