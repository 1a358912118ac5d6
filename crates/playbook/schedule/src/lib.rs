//! A playbook's `schedule`: reading it from YAML, and the times that it names.
//!
//! It is apart from `noetl-playbook` so that meta, which links no connector, can use it.

use chrono::DateTime;
use chrono_tz::{TZ_VARIANTS, Tz};
use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use noetl_core::{Error, Result, now_micros};
use noetl_options::{Diagnostics, Key, Shape, nearest, yaml::Node};

const DEFAULT_TIMEZONE: &str = "UTC";
const CRON_HINT: &str =
    "write minute, hour, day of the month, month and day of the week, as in \"0 3 * * *\"";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timetable {
    pub cron: String,
    /// An IANA name.
    pub timezone: String,
}

impl Timetable {
    /// The top-level key.
    pub fn key() -> Key {
        let keys = vec![
            Key::required("cron", Shape::Text, "When to run, such as \"0 3 * * *\""),
            Key::optional("timezone", Shape::Text, "Whose clock `cron` goes by; else UTC"),
        ];
        Key::optional("schedule", Shape::Mapping(keys), "When a server runs it, after --detach")
    }

    /// A playbook's schedule, if it has a usable one. This checks the values; a mistake in the keys
    /// is found by checking the shape of [`Self::key`].
    pub fn read(playbook: &Node, diagnostics: &mut Diagnostics) -> Option<Self> {
        let schedule = playbook.get("schedule")?;
        let (cron, zone) = (schedule.get("cron")?, schedule.get("timezone"));
        let timezone = zone.and_then(Node::text).unwrap_or(DEFAULT_TIMEZONE).to_owned();
        let timetable = Self { cron: cron.text()?.to_owned(), timezone };
        let errors_before = diagnostics.len();
        if let Err(error) = timetable.zone() {
            let names = TZ_VARIANTS.iter().map(|zone| zone.name());
            let hint = match nearest(&timetable.timezone, names) {
                Some(name) => format!("did you mean `{name}`?"),
                None => "write an IANA name, such as Europe/Berlin".to_owned(),
            };
            diagnostics.error(zone.unwrap_or(schedule).line, error).hint(hint);
        }
        if let Err(error) = timetable.pattern() {
            diagnostics.error(cron.line, error).hint(CRON_HINT);
        } else if let Ok(None) = timetable.next_after(now_micros()) {
            let message = format!("`cron` names no day that exists: \"{}\"", timetable.cron);
            diagnostics.error(cron.line, message).hint(CRON_HINT);
        }
        (diagnostics.len() == errors_before).then_some(timetable)
    }

    /// The first of its times that is later than this one, if it has any. Both are in microseconds.
    pub fn next_after(&self, micros: i64) -> Result<Option<i64>> {
        let (pattern, zone) = (self.pattern()?, self.zone()?);
        let whole_second = DateTime::from_timestamp(micros.div_euclid(1_000_000), 0);
        let next = whole_second
            .and_then(|time| pattern.find_next_occurrence(&time.with_timezone(&zone), false).ok());
        Ok(next.map(|time| time.timestamp_micros()))
    }

    fn zone(&self) -> Result<Tz> {
        let unknown = |_| Error::invalid(format!("unknown `timezone` `{}`", self.timezone));
        self.timezone.parse().map_err(unknown)
    }

    /// When the clocks change, a time that is skipped or repeated counts once. Only a pattern for
    /// every hour keeps its pace instead, which would otherwise stand still for an hour.
    fn pattern(&self) -> Result<Cron> {
        let parse = |rule| {
            let parser = CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed);
            parser.fixed_time_rule(rule).build().parse(&self.cron).map_err(|error| {
                Error::invalid(format!("`cron` cannot be \"{}\": {error}", self.cron))
            })
        };
        let by_the_clock = parse(FixedTimeRule::All)?;
        let is_hourly = (0..24).all(|hour| by_the_clock.pattern.hour_match(hour).unwrap_or(false));
        if is_hourly { parse(FixedTimeRule::SingleValue) } else { Ok(by_the_clock) }
    }
}

#[cfg(test)]
mod tests {
    use noetl_options::yaml;

    use super::*;

    /// The next three runs in Berlin. Each is found from a moment after the last, as meta does.
    fn runs(cron: &str, after: &str) -> String {
        let timetable = Timetable { cron: cron.into(), timezone: "Europe/Berlin".into() };
        let mut now = DateTime::parse_from_rfc3339(after).unwrap().timestamp_micros();
        let next = [(); 3].map(|()| {
            now = timetable.next_after(now + 200_000).unwrap().unwrap();
            let time = DateTime::from_timestamp_micros(now).unwrap();
            time.with_timezone(&Tz::Europe__Berlin).format("%d %H:%M%z").to_string()
        });
        next.join(", ")
    }

    #[test]
    fn a_time_that_is_skipped_or_repeated_leads_to_one_run() {
        let (spring, autumn) = ("2025-03-30T01:10:00+01:00", "2025-10-26T01:10:00+02:00");
        for (cron, after, expected) in [
            ("30 2 * * *", spring, "30 03:00+0200, 31 02:30+0200, 01 02:30+0200"),
            ("30 2 * * *", autumn, "26 02:30+0200, 27 02:30+0100, 28 02:30+0100"),
            ("*/30 2 * * *", spring, "30 03:00+0200, 31 02:00+0200, 31 02:30+0200"),
            ("*/30 2 * * *", autumn, "26 02:00+0200, 26 02:30+0200, 27 02:00+0100"),
            ("0 2,3 * * *", spring, "30 03:00+0200, 31 02:00+0200, 31 03:00+0200"),
            ("0 * * * *", spring, "30 03:00+0200, 30 04:00+0200, 30 05:00+0200"),
            ("0 * * * *", autumn, "26 02:00+0200, 26 02:00+0100, 26 03:00+0100"),
            // A run that starts late, in the repeated hour, is not due again in it.
            (
                "30 2 * * *",
                "2025-10-26T02:10:00+01:00",
                "27 02:30+0100, 28 02:30+0100, 29 02:30+0100",
            ),
        ] {
            assert_eq!(runs(cron, after), expected, "{cron} after {after}");
        }
    }

    #[test]
    fn a_mistake_is_reported_on_its_line() {
        for (cron, timezone, expected) in [
            ("0 3 * *", "UTC", "p.yaml:2: `cron` cannot be \"0 3 * *\""),
            ("0 25 * * *", "UTC", "p.yaml:2: `cron` cannot be"),
            ("*/0 é * * *", "UTC", "p.yaml:2: `cron` cannot be"),
            ("0 3 30 2 *", "UTC", "p.yaml:2: `cron` names no day"),
            ("0 3 * * *", "Europe/Berln", "did you mean `Europe/Berlin`?"),
            ("0 3 * * *", "+02:00", "p.yaml:3: unknown `timezone`"),
        ] {
            let mut diagnostics = Diagnostics::new("p.yaml");
            let text = format!("schedule:\n  cron: '{cron}'\n  timezone: '{timezone}'");
            let root = yaml::read(&text, &mut diagnostics).unwrap();
            assert_eq!(Timetable::read(&root, &mut diagnostics), None);
            let error = diagnostics.into_result().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
