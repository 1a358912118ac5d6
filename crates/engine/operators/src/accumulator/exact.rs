//! A sum of binary fractions with no rounding, so that taking a term out restores the sum before it.

use noetl_core::Result;
use num_bigint::{BigInt, Sign};

use crate::state::{ValueReader, put_bytes, put_int, put_wide};

/// `digits × 2^exponent`.
#[derive(Clone, Default)]
pub(super) struct Big {
    pub(super) digits: BigInt,
    pub(super) exponent: i32,
}

impl Big {
    pub(super) fn add(&mut self, digits: BigInt, exponent: i32) {
        if exponent < self.exponent {
            self.digits <<= self.exponent - exponent;
            self.exponent = exponent;
        }
        self.digits += digits << (exponent - self.exponent);
    }

    /// The nearest double to this over a positive `divisor`.
    pub(super) fn quotient(&self, divisor: i128) -> f64 {
        let size = self.digits.magnitude() << 256u32;
        let divisor = num_bigint::BigUint::from(divisor as u128);
        let (quotient, rest) = (&size / &divisor, size % divisor);
        let Some(zeros) = quotient.trailing_zeros() else { return 0.0 };
        // The lowest bit stands for all that were cut off, which is enough to round by.
        let cut = quotient.bits() - 64;
        let top = (quotient >> cut).iter_u64_digits().next().unwrap_or(0);
        let top = top | u64::from(zeros < cut || rest.bits() > 0);
        let size = times_power_of_two(top as f64, self.exponent + cut as i32 - 256);
        if self.digits.sign() == Sign::Minus { -size } else { size }
    }
}

/// Terms of like size add up in 128 bits. What does not fit moves to the heap.
#[derive(Default)]
pub(super) struct Exact {
    digits: i128,
    exponent: i32,
    spilled: Option<Box<Big>>,
}

impl Exact {
    /// Adds `digits × 2^exponent`.
    #[inline(always)]
    pub(super) fn add(&mut self, digits: i128, exponent: i32) {
        let shift = (exponent - self.exponent) as u32;
        let sum = shifted(digits, shift).and_then(|term| self.digits.checked_add(term));
        match sum {
            Some(sum) => self.digits = sum,
            None if digits == 0 => {}
            None => self.realign(digits, exponent),
        }
    }

    #[inline(never)]
    fn realign(&mut self, digits: i128, exponent: i32) {
        let own = shifted(self.digits, (self.exponent - exponent) as u32);
        let sum = own.and_then(|own| own.checked_add(digits));
        if sum.is_none() && self.digits != 0 {
            self.add_big(self.digits.into(), self.exponent);
        }
        (self.digits, self.exponent) = (sum.unwrap_or(digits), exponent);
    }

    pub(super) fn add_big(&mut self, digits: BigInt, exponent: i32) {
        self.spilled.get_or_insert_default().add(digits, exponent);
    }

    pub(super) fn to_big(&self) -> Big {
        let mut big = self.spilled.as_deref().cloned().unwrap_or_default();
        big.add(self.digits.into(), self.exponent);
        big
    }

    /// The nearest double.
    pub(super) fn to_f64(&self) -> f64 {
        match self.spilled {
            None => times_power_of_two(self.digits as f64, self.exponent),
            Some(_) => self.to_big().quotient(1),
        }
    }

    pub(super) fn save(&self, out: &mut Vec<u8>) {
        put_wide(out, self.digits);
        put_int(out, self.exponent.into());
        match self.spilled.as_deref().filter(|big| big.digits.sign() != Sign::NoSign) {
            None => put_bytes(out, &[]),
            Some(big) => {
                put_bytes(out, &big.digits.to_signed_bytes_le());
                put_int(out, big.exponent.into());
            }
        }
    }

    pub(super) fn merge(&mut self, saved: &mut ValueReader<'_>) -> Result<()> {
        self.add(saved.wide()?, saved.int()? as i32);
        if let digits @ [_, ..] = saved.bytes()? {
            self.add_big(BigInt::from_signed_bytes_le(digits), saved.int()? as i32);
        }
        Ok(())
    }
}

/// A finite double as digits and an exponent.
#[inline(always)]
pub(super) fn decompose(value: f64) -> (i64, i32) {
    let bits = value.to_bits();
    let biased = (bits >> 52) as i32 & 0x7ff;
    let size = (bits & ((1 << 52) - 1) | u64::from(biased != 0) << 52) as i64;
    (if value < 0.0 { -size } else { size }, biased.max(1) - 1075)
}

#[inline(always)]
fn shifted(digits: i128, shift: u32) -> Option<i128> {
    digits.checked_shl(shift).filter(|shifted| shifted >> shift == digits)
}

fn times_power_of_two(mut value: f64, mut exponent: i32) -> f64 {
    while exponent != 0 {
        let step = exponent.clamp(-1000, 1000);
        value *= f64::from_bits(((1023 + step) as u64) << 52);
        exponent -= step;
    }
    value
}
