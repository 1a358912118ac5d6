//! Positions in the binary log: sets of global transaction ids (GTIDs).
//!
//! A transaction has the same GTID on every server that has it, so a position holds after a change
//! of primary. MySQL numbers the transactions of each server, and MariaDB those of each domain.

use std::collections::BTreeMap;

use mysql_async::{GnoInterval, Sid};
use mysql_common::packets::Tag;
use noetl_core::{Error, Result};
use noetl_database::Position;
use serde::{Deserialize, Serialize};

/// By a server's UUID, perhaps with `:tag`, or by a domain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Gtids(BTreeMap<String, Numbers>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Numbers {
    /// First and last. They are in order, and no two touch.
    ranges: Vec<(u64, u64)>,
    /// In MariaDB, the server that wrote the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    server_id: Option<u32>,
}

impl Numbers {
    fn last(&self) -> u64 {
        self.ranges.last().map_or(0, |range| range.1)
    }

    fn merge(&mut self, other: &Self) {
        if other.last() > self.last() {
            self.server_id = other.server_id;
        }
        self.ranges.extend(&other.ranges);
        self.ranges.sort_unstable();
        self.ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            kept.1 = if touches { kept.1.max(next.1) } else { kept.1 };
            touches
        });
    }
}

fn unreadable(text: &str) -> Error {
    Error::failed(format!("`{text}` is not a set of GTIDs"))
}

impl Gtids {
    pub(super) fn mysql(uuid: [u8; 16], tag: Option<&str>, number: u64) -> Self {
        let source = hex::encode(uuid) + &tag.map_or(String::new(), |tag| format!(":{tag}"));
        Self([(source, Numbers { ranges: vec![(number, number)], server_id: None })].into())
    }

    /// It stands for all that is before it in its domain too.
    pub(super) fn mariadb(domain: u32, server_id: u32, number: u64) -> Self {
        let numbers = Numbers { ranges: vec![(0, number)], server_id: Some(server_id) };
        Self([(domain.to_string(), numbers)].into())
    }

    /// Reads `uuid:1-5:7:tag:1-2,…` or `domain-server-number,…`.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let mut all = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            all.add_part(part).ok_or_else(|| unreadable(text))?;
        }
        Ok(all)
    }

    fn add_part(&mut self, part: &str) -> Option<()> {
        let Some((uuid, items)) = part.split_once(':') else {
            let [domain, server, number] = part.split('-').collect::<Vec<_>>()[..] else {
                return None;
            };
            self.merge(&Self::mariadb(
                domain.parse().ok()?,
                server.parse().ok()?,
                number.parse().ok()?,
            ));
            return Some(());
        };
        let uuid = uuid.replace('-', "").to_lowercase();
        let mut source = uuid.clone();
        // `gtid_owned` writes a thread's id after each number.
        for item in items.split(':').filter_map(|item| item.split('#').next()) {
            if !item.starts_with(|c: char| c.is_ascii_digit()) {
                source = format!("{uuid}:{item}");
                continue;
            }
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let ranges = vec![(first.parse().ok()?, last.parse().ok()?)];
            self.0.entry(source.clone()).or_default().merge(&Numbers { ranges, server_id: None });
        }
        Some(())
    }

    /// As MySQL's request for the log takes it.
    pub(super) fn sids(&self) -> Result<Vec<Sid<'static>>> {
        let sid = |(source, numbers): (&String, &Numbers)| {
            let (uuid, tag) = source.split_once(':').unwrap_or((source, ""));
            let intervals =
                numbers.ranges.iter().map(|range| GnoInterval::new(range.0, range.1 + 1));
            let sid = Sid::new(hex::decode(uuid).ok()?.try_into().ok()?)
                .with_intervals(intervals.collect());
            Some(if tag.is_empty() { sid } else { sid.with_tag(Tag::new(tag.to_owned()).ok()?) })
        };
        self.0.iter().map(|part| sid(part).ok_or_else(|| unreadable(part.0))).collect()
    }

    /// As MariaDB's takes it.
    pub(super) fn connect_state(&self) -> String {
        let gtid = |(domain, numbers): (&String, &Numbers)| {
            format!("{domain}-{}-{}", numbers.server_id.unwrap_or_default(), numbers.last())
        };
        self.0.iter().map(gtid).collect::<Vec<_>>().join(",")
    }
}

impl Position for Gtids {
    fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|(source, wanted)| {
            let own = self.0.get(source).map_or(&[][..], |own| &own.ranges);
            wanted
                .ranges
                .iter()
                .all(|range| own.iter().any(|own| own.0 <= range.0 && range.1 <= own.1))
        })
    }

    fn merge(&mut self, other: &Self) {
        for (source, numbers) in &other.0 {
            match self.0.get_mut(source) {
                Some(own) => own.merge(numbers),
                None => drop(self.0.insert(source.clone(), numbers.clone())),
            }
        }
    }

    fn common(&self, other: &Self) -> Self {
        let common = |(source, own): (&String, &Numbers)| {
            let other = other.0.get(source)?;
            let pairs = own.ranges.iter().flat_map(|a| other.ranges.iter().map(move |b| (a, b)));
            let overlaps = pairs.map(|(a, b)| (a.0.max(b.0), a.1.min(b.1)));
            let ranges: Vec<_> = overlaps.filter(|(first, last)| first <= last).collect();
            let server_id =
                if own.last() <= other.last() { own.server_id } else { other.server_id };
            (!ranges.is_empty()).then(|| (source.clone(), Numbers { ranges, server_id }))
        };
        Self(self.0.iter().filter_map(common).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(text: &str) -> Gtids {
        Gtids::parse(&text.replace('U', "3E11FA47-71CA-11E1-9E33-C80AA9429562")).unwrap()
    }

    #[test]
    fn sets_of_transactions_are_joined_and_compared() {
        let mut all = set("U:1-3:7:blue:1-2");
        all.merge(&set("U:4-5,\nU:6#81"));
        assert_eq!(all, set("U:1-7:blue:1-2"));
        assert!(all.covers(&set("U:2:5-7")) && !all.covers(&set("U:blue:3")));
        assert_eq!(all.common(&set("U:3-4:6-9")), set("U:3-4:6-7"));
        assert_eq!(all.sids().unwrap().len(), 2);

        let (old, mut new) = (set("0-1-9,4-1-2"), set("0-2-11"));
        assert_eq!(old.common(&new).connect_state(), "0-1-9");
        new.merge(&old);
        assert_eq!(new.connect_state(), "0-2-11,4-1-2");
        assert!(Gtids::parse("0-1").is_err());
    }
}
