//! Holds each relative link of the manual to a file that exists, and each anchor to a heading there.

use std::fs;
use std::path::Path;

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use rekindle_e2e::{Cmd, project_root};

fn links(page: &str) -> impl Iterator<Item = String> {
    Parser::new_ext(page, Options::ENABLE_TABLES).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
            Some(dest_url.to_string())
        }
        _ => None,
    })
}

/// As GitHub makes them from the headings.
fn anchors(page: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    let mut heading = String::new();
    for event in Parser::new(page) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading += &text,
            Event::End(TagEnd::Heading(_)) => {
                heading.retain(|it| it.is_alphanumeric() || " -_".contains(it));
                anchors.push(heading.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if anchor.is_empty() {
        return target.exists();
    }
    fs::read_to_string(target).is_ok_and(|text| anchors(&text).iter().any(|it| it == anchor))
}

#[test]
fn each_link_and_anchor_resolves() {
    let find = Cmd::new("find").args(["README.md", "CHANGELOG.md", "docs", "-name", "*.md"]);
    let mut broken = Vec::new();
    let mut count = 0;
    for name in find.current_dir(project_root()).ok().stdout.lines() {
        let page = project_root().join(name);
        for link in links(&fs::read_to_string(&page).unwrap()).filter(|it| !it.contains("://")) {
            count += 1;
            if !resolves(&page, &link) {
                broken.push(format!("{name}: {link}"));
            }
        }
    }
    assert!(count > 0, "found no link");
    assert!(broken.is_empty(), "these links lead nowhere: {broken:#?}");
}
