use crate::orders::Report;
use crate::*;

fn sample() -> Patch {
    let fixup = |part, at, field, to, addend| Fixup { part, at, field, to, addend };
    Patch {
        target: Target::Service,
        build_id: vec![7; 20],
        code: vec![0; 12],
        data: vec![0; 8],
        fixups: vec![
            fixup(Part::Code, 0, Field::Relative32, Referent::Symbol(0x100), -4),
            fixup(Part::Code, 8, Field::Unsigned32, Referent::Own(Part::Data), 1),
            fixup(Part::Data, 0, Field::Absolute64, Referent::Own(Part::Code), 2),
        ],
        sites: vec![Site {
            function: "f".into(),
            symbol: 0x200,
            skip: 4,
            expected: [Some(0x90); JUMP],
            is_one_instruction: false,
            entry: 4,
            indirect: None,
        }],
    }
}

fn link(code: u64) -> Result<Linked, Error> {
    sample().link(&LoadAddresses { code, data: 0x9000, return_thunk: 0, symbol: &|at| at + 0x1000 })
}

#[test]
fn each_field_and_jump_gets_its_address() {
    let linked = link(0x2000).unwrap();
    assert_eq!(linked.code, [0xfc, 0xf0, 0xff, 0xff, 0, 0, 0, 0, 1, 0x90, 0, 0]);
    assert_eq!(linked.data, 0x2002u64.to_le_bytes());
    assert_eq!(linked.jumps, [(0x1204, [0xe9, 0xfb, 0x0d, 0, 0])]);
    assert_eq!(link(1 << 32), Err(Error::OutOfReach));
}

#[test]
fn each_fault_is_refused_with_its_reason() {
    assert_eq!(Patch::parse(&sample().to_bytes()), Ok(sample()));
    type Change = fn(&mut Patch);
    let faults: [(Change, &str); 9] = [
        (|it| it.code.resize(Patch::MAX_CODE_BYTES + 1, 0), "too large"),
        (|it| it.data.truncate(7), "fix-up lies outside"),
        (|it| it.fixups[0].at = u32::MAX, "fix-up lies outside"),
        (|it| it.sites[0].entry = 12, "entry lies outside"),
        (|it| it.sites.push(Site { symbol: 0x208, ..it.sites[0].clone() }), "twice"),
        (|it| it.sites.clear(), "no function"),
        (|it| it.sites[0].function.push('\n'), "name"),
        (|it| it.sites[0].expected[4] = None, "does not know"),
        (|it| it.build_id.clear(), "build ID"),
    ];
    for (fault, reason) in faults {
        let mut patch = sample();
        fault(&mut patch);
        let refusal = Patch::parse(&patch.to_bytes()).unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
    assert_eq!(Patch::parse(b"rekindle-patch\x02\0{}"), Err(Error::Version(2)));
    assert_eq!(Patch::parse(b"rekindle-patch"), Err(Error::NotAPatch));
}

#[test]
fn only_patches_of_one_function_in_one_build_conflict() {
    let mut other = sample();
    assert_eq!(sample().conflict(&other), Some("f"));
    other.sites[0].symbol += 9;
    assert_eq!(sample().conflict(&other), None);
    assert_eq!(sample().conflict(&Patch { build_id: vec![8; 20], ..sample() }), None);
}

#[test]
fn a_guest_cannot_put_control_characters_in_a_message() {
    let error = Some("\x1b[2J\n".repeat(500));
    let sent = serde_json::to_vec(&Report { error, ..Report::greeting() });
    assert_eq!(Report::parse(&sent.unwrap()).unwrap().error, Some(" [2J ".repeat(80)));
}
