//! The time zone and the date style in which times are read, written and computed with.
//!
//! They bear on nearly every function of this crate, so they are a setting of the thread rather
//! than an argument. Whoever runs work for a session or a view sets them around that work.

use std::{cell::Cell, fmt, future::poll_fn, pin::pin, str::FromStr};

use noetl_core::{Error, Result};

use crate::{Type, Zone};

/// How a date such as `03/04/05` is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DateOrder {
    Mdy,
    Dmy,
    Ymd,
}

impl DateOrder {
    pub fn name(self) -> &'static str {
        ["MDY", "DMY", "YMD"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Mdy, Self::Dmy, Self::Ymd]
            .into_iter()
            .find(|own| own.name().eq_ignore_ascii_case(name))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Locale {
    pub zone: Zone,
    pub date_order: DateOrder,
}

const DEFAULT: Locale = Locale { zone: Zone::UTC, date_order: DateOrder::Mdy };

thread_local! {
    static CURRENT: Cell<Locale> = const { Cell::new(DEFAULT) };
}

struct Restore(Locale);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

impl Default for Locale {
    fn default() -> Self {
        DEFAULT
    }
}

impl Locale {
    #[inline]
    pub fn current() -> Self {
        CURRENT.get()
    }

    /// The zone whose clock a value of this type is shown on. Only `timestamptz` has one.
    pub fn zone_of(ty: &Type) -> Zone {
        if *ty == Type::TimestampTz { Self::current().zone } else { Zone::UTC }
    }

    /// Makes it the current one during `work`.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(CURRENT.replace(self));
        work()
    }

    /// Makes it the current one whenever `work` is polled.
    pub async fn scope<T>(self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| self.enter(|| work.as_mut().poll(context))).await
    }
}

/// As a plan stores it. The default is empty.
impl fmt::Display for Locale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == DEFAULT {
            Ok(())
        } else {
            write!(f, "{} {}", self.zone, self.date_order.name())
        }
    }
}

impl FromStr for Locale {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((zone, order)) = text.split_once(' ') else { return Ok(DEFAULT) };
        let date_order = DateOrder::named(order);
        let date_order = date_order
            .ok_or_else(|| Error::corrupt(format!("a plan has the date order `{order}`")))?;
        Ok(Self { zone: Zone::of_setting(zone)?, date_order })
    }
}
