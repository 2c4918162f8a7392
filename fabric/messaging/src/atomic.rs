//! The arithmetic of the atomic operations. Integers wrap around.

use senic_wire::{Atomic, Datatype, Operation};

/// One of the types of element.
trait Element: Copy + PartialOrd + From<bool> {
    fn load(bytes: &[u8]) -> Self;
    fn store(self, into: &mut [u8]);
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
}

macro_rules! element {
    ($sum:path, $product:path; $type:ty) => {
        impl Element for $type {
            fn load(bytes: &[u8]) -> Self {
                Self::from_le_bytes(std::array::from_fn(|index| bytes[index]))
            }
            fn store(self, into: &mut [u8]) {
                into.copy_from_slice(&self.to_le_bytes());
            }
            fn sum(self, other: Self) -> Self {
                $sum(self, other)
            }
            fn product(self, other: Self) -> Self {
                $product(self, other)
            }
        }
    };
    (integers $($type:ty)*) => { $(element!(Self::wrapping_add, Self::wrapping_mul; $type);)* };
    (floats $($type:ty)*) => { $(element!(std::ops::Add::add, std::ops::Mul::mul; $type);)* };
}
element!(integers i8 u8 i16 u16 i32 u32 i64 u64);
element!(floats f32 f64);

/// Returns the target's new bytes. `old` and `operands` have the lengths that `atomic` gives them.
pub(crate) fn apply(atomic: Atomic, old: &[u8], operands: &[u8]) -> Vec<u8> {
    let apply_to_element = match atomic.datatype {
        Datatype::I8 => apply_to::<i8>,
        Datatype::U8 => apply_to::<u8>,
        Datatype::I16 => apply_to::<i16>,
        Datatype::U16 => apply_to::<u16>,
        Datatype::I32 => apply_to::<i32>,
        Datatype::U32 => apply_to::<u32>,
        Datatype::I64 => apply_to::<i64>,
        Datatype::U64 => apply_to::<u64>,
        Datatype::F32 => apply_to::<f32>,
        Datatype::F64 => apply_to::<f64>,
    };
    let (mut new, size) = (old.to_vec(), atomic.datatype.size());
    // Without compare values, the operands stand in for them.
    let compares = &operands[operands.len().saturating_sub(old.len())..];
    for ((target, operand), compare) in
        new.chunks_mut(size).zip(operands.chunks(size)).zip(compares.chunks(size))
    {
        apply_to_element(atomic.operation, target, operand, compare);
    }
    new
}

fn apply_to<T: Element>(operation: Operation, target: &mut [u8], operand: &[u8], compare: &[u8]) {
    let mut bitwise = |combine: fn(u8, u8, u8) -> u8| {
        for ((target, &operand), &mask) in target.iter_mut().zip(operand).zip(compare) {
            *target = combine(*target, operand, mask);
        }
    };
    match operation {
        Operation::BitOr => bitwise(|old, operand, _| old | operand),
        Operation::BitAnd => bitwise(|old, operand, _| old & operand),
        Operation::BitXor => bitwise(|old, operand, _| old ^ operand),
        Operation::MaskedSwap => bitwise(|old, operand, mask| operand & mask | old & !mask),
        _ => combine(operation, T::load(target), T::load(operand), T::load(compare)).store(target),
    }
}

/// The result of an operation that is not bitwise.
fn combine<T: Element>(operation: Operation, old: T, operand: T, compare: T) -> T {
    let is_true = |value: T| value != T::from(false);
    let swap_if = |condition: bool| if condition { operand } else { old };
    match operation {
        Operation::Min => swap_if(operand < old),
        Operation::Max => swap_if(operand > old),
        Operation::Sum => old.sum(operand),
        Operation::Product => old.product(operand),
        Operation::LogicalOr => T::from(is_true(old) || is_true(operand)),
        Operation::LogicalAnd => T::from(is_true(old) && is_true(operand)),
        Operation::LogicalXor => T::from(is_true(old) != is_true(operand)),
        Operation::Write => operand,
        Operation::SwapIfEqual => swap_if(compare == old),
        Operation::SwapIfNotEqual => swap_if(compare != old),
        Operation::SwapIfLessOrEqual => swap_if(compare <= old),
        Operation::SwapIfLess => swap_if(compare < old),
        Operation::SwapIfGreaterOrEqual => swap_if(compare >= old),
        Operation::SwapIfGreater => swap_if(compare > old),
        Operation::Read
        | Operation::BitOr
        | Operation::BitAnd
        | Operation::BitXor
        | Operation::MaskedSwap => old,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operation_gives_what_libfabric_defines() {
        let expected = [-6, 5, -1, -30, 1, 1, -1, 0, 0, -1, -6, 5, -6, 5, -6, -6, 5, 5, -7];
        for (operation, expected) in Operation::ALL.into_iter().zip(expected) {
            let atomic = Atomic { operation, datatype: Datatype::I16, count: 1 };
            let operands = [5_i16.to_le_bytes(), 3_i16.to_le_bytes()].concat();
            let new = apply(atomic, &(-6_i16).to_le_bytes(), &operands[..atomic.operands_len()]);
            assert_eq!(i16::load(&new), expected, "{operation:?}");
        }
    }

    #[test]
    fn arrays_are_combined_by_element_and_integers_wrap_around() {
        let sum = |datatype| Atomic { operation: Operation::Sum, datatype, count: 2 };
        assert_eq!(apply(sum(Datatype::U8), &[255, 1], &[2, 3]), [1, 4]);
        let bytes = |values: [f64; 2]| values.map(f64::to_le_bytes).concat();
        assert_eq!(
            apply(sum(Datatype::F64), &bytes([0.5, 1.0]), &bytes([2.0, -4.0])),
            bytes([2.5, -3.0])
        );
    }
}
