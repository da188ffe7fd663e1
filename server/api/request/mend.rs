//! Mends JSON as clients write it.

/// Writes U+FFFD for each escape that is half of a surrogate pair, as JavaScript leaves them where it cuts a text. Says
/// whether there was one.
pub(in crate::api) fn lone_surrogates(json: &mut [u8]) -> bool {
    let surrogate = |json: &[u8], at: usize| {
        let digits = str::from_utf8(json.get(at..at + 6)?.strip_prefix(br"\u")?).ok()?;
        u16::from_str_radix(digits, 16).ok().filter(|code| (0xd800..0xe000).contains(code))
    };
    let (mut at, mut found) = (0, false);
    while let Some(distance) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += distance;
        at += match (surrogate(json, at), surrogate(json, at + 6)) {
            (Some(..0xdc00), Some(0xdc00..)) => 12,
            (Some(_), _) => {
                json[at..at + 6].copy_from_slice(br"\ufffd");
                found = true;
                6
            }
            (None, _) => 2,
        };
    }
    found
}

/// The same JSON with `2048.0` and `2e3` written as whole numbers, unless it has strings.
pub(super) fn whole_numbers(json: &str) -> Vec<u8> {
    const ENDS: [char; 3] = [',', '[', ']'];
    let (mut mended, json) = (Vec::new(), if json.contains('"') { "" } else { json });
    for item in json.split_inclusive(ENDS) {
        let (number, end) = item.split_at(item.trim_end_matches(ENDS).len());
        let whole =
            number.trim().parse::<f64>().ok().filter(|number| number.fract() == 0.0 && number.abs() < 2f64.powi(53));
        mended.extend(whole.map_or(number.to_owned(), |whole| (whole as i64).to_string()).bytes().chain(end.bytes()));
    }
    mended
}

#[test]
fn only_halves_of_pairs_are_replaced() {
    let mut json = br#""\ud83d\ude00 \\ud83d \ud83d\ud83d\ude00 \uDE00\ud83d" \"#.to_vec();
    assert!(lone_surrogates(&mut json) && !lone_surrogates(&mut json));
    assert_eq!(json, br#""\ud83d\ude00 \\ud83d \ufffd\ud83d\ude00 \ufffd\ufffd" \"#);
}

#[test]
fn only_whole_numbers_lose_their_point() {
    assert_eq!(whole_numbers("[[2048.0, 1.5], -1e3,1e300, false]"), b"[[2048, 1.5],-1000,1e300, false]");
}
