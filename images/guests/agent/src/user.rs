//! Finds who a program runs as, by the rules of OCI's image specification.

use std::{fs, io};

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// Includes `gid`.
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    pub fn in_image(wanted: Option<&str>) -> io::Result<Self> {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        let user =
            Self::find(wanted.unwrap_or_default(), &read("/etc/passwd"), &read("/etc/group"));
        user.map_err(io::Error::other)
    }

    /// `passwd` and `group` are the texts of those files. A number needs no entry in them.
    fn find(wanted: &str, passwd: &str, group: &str) -> Result<Self, String> {
        let (user, only_group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if user.is_empty() { "0" } else { user };
        let missing = |name, file| format!("the image has no {name:?} in /etc/{file}");
        let (uid, account) = find(passwd, user).ok_or_else(|| missing(user, "passwd"))?;
        let field = |index: usize| account.get(index).copied().filter(|text| !text.is_empty());

        let gid = match only_group {
            "" => field(3).and_then(id).unwrap_or(0),
            name => find(group, name).ok_or_else(|| missing(name, "group"))?.0,
        };
        let mut groups = vec![gid];
        if let (Some(name), "") = (field(0), only_group) {
            let lists = |list: &&str| list.split(',').any(|member| member == name);
            let joined = entries(group).filter(|(_, fields)| fields.get(3).is_some_and(lists));
            groups.extend(joined.map(|(id, _)| id).filter(|id| *id != gid));
        }
        Ok(Self { uid, gid, groups, home: field(5).unwrap_or("/").to_owned() })
    }
}

/// To the kernel, the highest number means "leave it as it is", which here would be root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// Both files have a name first and an id third.
fn entries(file: &str) -> impl Iterator<Item = (u32, Vec<&str>)> {
    let lines = file.lines().map(|line| line.trim().split(':').collect::<Vec<_>>());
    lines.filter_map(|fields| Some((id(fields.get(2)?)?, fields)))
}

fn find<'a>(file: &'a str, wanted: &str) -> Option<(u32, Vec<&'a str>)> {
    match id(wanted) {
        Some(wanted) => entries(file).find(|(id, _)| *id == wanted).or(Some((wanted, Vec::new()))),
        None => entries(file).find(|(_, fields)| fields[0] == wanted),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "root:x:0:0::/root:/bin/sh\nbroken\napp:x:1000:100::/home/app:/bin/sh\n";
    const GROUP: &str = "users:x:100:app\naudio:x:29:other,app\nvideo:x:44:apple\n";

    #[test]
    fn users_and_groups_go_by_name_or_number() {
        for (wanted, uid, groups, home) in [
            ("", 0, &[0][..], "/root"),
            ("app", 1000, &[100, 29], "/home/app"),
            ("1000", 1000, &[100, 29], "/home/app"),
            ("app:video", 1000, &[44], "/home/app"),
            ("7", 7, &[0], "/"),
            ("7:8", 7, &[8], "/"),
        ] {
            let expected = User { uid, gid: groups[0], groups: groups.into(), home: home.into() };
            assert_eq!(User::find(wanted, PASSWD, GROUP), Ok(expected), "{wanted}");
        }
    }

    #[test]
    fn an_unknown_name_never_becomes_root() {
        for wanted in ["nobody", "broken", "app:wheel", "4294967295", "-1"] {
            assert!(User::find(wanted, PASSWD, GROUP).is_err(), "{wanted}");
        }
    }
}
