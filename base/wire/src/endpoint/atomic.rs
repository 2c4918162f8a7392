//! The atomic operations that one endpoint can ask another to carry out on its memory.

use crate::DropReason;

/// The type of an atomic operation's elements, which are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Datatype {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
}

impl Datatype {
    /// Indexed by each type's code, which is also its number in libfabric's `enum fi_datatype`.
    pub const ALL: [Self; 10] = {
        use Datatype::*;
        [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64]
    };

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// What an atomic operation does to each element of the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Min,
    Max,
    Sum,
    Product,
    LogicalOr,
    LogicalAnd,
    BitOr,
    BitAnd,
    LogicalXor,
    BitXor,
    Read,
    Write,
    /// Writes the operand if the compare value is equal to the target. The five that follow compare
    /// the two, in that order, in other ways.
    SwapIfEqual,
    SwapIfNotEqual,
    SwapIfLessOrEqual,
    SwapIfLess,
    SwapIfGreaterOrEqual,
    SwapIfGreater,
    /// Writes those bits of the operand that are set in the compare value.
    MaskedSwap,
}

impl Operation {
    /// Indexed by each operation's code, which is also its number in libfabric's `enum fi_op`.
    pub const ALL: [Self; 19] = {
        use Operation::*;
        [
            Min,
            Max,
            Sum,
            Product,
            LogicalOr,
            LogicalAnd,
            BitOr,
            BitAnd,
            LogicalXor,
            BitXor,
            Read,
            Write,
            SwapIfEqual,
            SwapIfNotEqual,
            SwapIfLessOrEqual,
            SwapIfLess,
            SwapIfGreaterOrEqual,
            SwapIfGreater,
            MaskedSwap,
        ]
    };

    /// Whether the operation takes a compare value besides its operand.
    pub fn compares(self) -> bool {
        self as u8 >= Self::SwapIfEqual as u8
    }
}

/// An operation on an array of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    pub operation: Operation,
    pub datatype: Datatype,
    /// The number of elements.
    pub count: usize,
}

impl Atomic {
    /// The most bytes of the target's memory that one operation covers.
    pub const MAX_LEN: usize = 512;

    /// Bytes of the target's memory that the operation covers.
    pub fn target_len(&self) -> usize {
        self.count.saturating_mul(self.datatype.size())
    }

    /// Bytes in the operands and in the compare values that follow them.
    pub fn operands_len(&self) -> usize {
        let arrays =
            usize::from(self.operation != Operation::Read) + usize::from(self.operation.compares());
        arrays * self.target_len()
    }

    /// Whether the operation is short enough, and is not a bitwise one on floating-point numbers.
    pub fn is_valid(&self) -> bool {
        use Operation::{BitAnd, BitOr, BitXor, MaskedSwap};
        let is_bitwise = matches!(self.operation, BitOr | BitAnd | BitXor | MaskedSwap);
        self.target_len() <= Self::MAX_LEN
            && !(is_bitwise && matches!(self.datatype, Datatype::F32 | Datatype::F64))
    }

    pub(super) fn from_codes(operation: u8, datatype: u8, count: u16) -> Result<Self, DropReason> {
        let known = Operation::ALL.get(usize::from(operation));
        let known = known.zip(Datatype::ALL.get(usize::from(datatype)));
        known
            .map(|(&operation, &datatype)| Self { operation, datatype, count: count.into() })
            .filter(Self::is_valid)
            .ok_or(DropReason::Malformed)
    }
}
