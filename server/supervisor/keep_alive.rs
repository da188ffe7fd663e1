//! How long an idle model stays loaded, as Ollama spells it.

use std::str::FromStr;
use std::time::Duration;

use jiff::SignedDuration;

/// Anything longer is for ever, which keeps the arithmetic on times from overflowing.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// None is for ever.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct KeepAlive(pub Option<Duration>);

impl KeepAlive {
    pub(crate) const USUAL: KeepAlive = KeepAlive(Some(Duration::from_secs(300)));
    pub(crate) const ZERO: KeepAlive = KeepAlive(Some(Duration::ZERO));
}

impl FromStr for KeepAlive {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<KeepAlive, &'static str> {
        let seconds = text.parse().or_else(|_| text.parse().map(|time: SignedDuration| time.as_secs_f64()));
        let seconds = seconds.ok().filter(|seconds| !seconds.is_nan());
        let seconds =
            seconds.ok_or("must be seconds or a duration such as 10m or 1h30m; a negative one is for ever")?;
        Ok(KeepAlive(Duration::try_from_secs_f64(seconds).ok().filter(|time| *time < LONGEST)))
    }
}

#[test]
fn it_is_seconds_or_a_duration() {
    let seconds = |text: &str| text.parse::<KeepAlive>().map(|kept| kept.0.map(|time| time.as_secs_f64()));
    for (text, expected) in
        [("0", 0.0), ("0s", 0.0), ("1.5", 1.5), ("300ms", 0.3), ("1h30m", 5400.0), ("5m0s", 300.0), ("1.5h", 5400.0)]
    {
        assert_eq!(seconds(text), Ok(Some(expected)), "{text}");
    }
    assert!(["-1", "-1m", "1e300", "2562047h47m16.854775807s"].iter().all(|text| seconds(text) == Ok(None)));
    assert!(["", "soon", "nan"].iter().all(|text| seconds(text).is_err()));
}
