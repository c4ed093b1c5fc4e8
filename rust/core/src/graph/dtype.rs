//! Element types, and NumPy's rules for combining them.

use crate::named;
use DType::*;

named! {
    /// The 8-bit and narrower floats are one type per width: only their size matters here.
    DType, "dtype", Graph:
    Bool = "bool",
    Int2 = "int2" | "uint2",
    Int4 = "int4" | "uint4",
    Int8 = "int8",
    Int16 = "int16",
    Int32 = "int32",
    Int64 = "int64",
    UInt8 = "uint8",
    UInt16 = "uint16",
    UInt32 = "uint32",
    UInt64 = "uint64",
    Float4 = "float4",
    Float6 = "float6",
    Float8 = "float8" | "fp8",
    Float16 = "float16" | "fp16",
    BFloat16 = "bfloat16" | "bf16",
    Float32 = "float32" | "fp32",
    Float64 = "float64" | "fp64",
    Complex64 = "complex64",
    Complex128 = "complex128",
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Category {
    Bool,
    Integer,
    Float,
    Complex,
}

impl DType {
    pub fn bits(self) -> u64 {
        match self {
            Int2 => 2,
            Int4 | Float4 => 4,
            Float6 => 6,
            Bool | Int8 | UInt8 | Float8 => 8,
            Int16 | UInt16 | Float16 | BFloat16 => 16,
            Int32 | UInt32 | Float32 => 32,
            Int64 | UInt64 | Float64 | Complex64 => 64,
            Complex128 => 128,
        }
    }

    fn category(self) -> Category {
        match self {
            Bool => Category::Bool,
            Float4 | Float6 | Float8 | Float16 | BFloat16 | Float32 | Float64 => Category::Float,
            Complex64 | Complex128 => Category::Complex,
            _ => Category::Integer,
        }
    }

    fn is_unsigned(self) -> bool {
        matches!(self, UInt8 | UInt16 | UInt32 | UInt64)
    }

    pub fn is_inexact(self) -> bool {
        self.category() >= Category::Float
    }

    /// The type that `exp` and its like give: the narrowest float that holds every value.
    pub fn inexact(self) -> Self {
        match self.bits() {
            _ if self.is_inexact() => self,
            ..=8 => Float16,
            16 => Float32,
            _ => Float64,
        }
    }

    /// The type that sums and products accumulate in.
    pub fn accumulator(self) -> Self {
        match self {
            _ if self.is_inexact() => self,
            _ if self.is_unsigned() => UInt64,
            _ => Int64,
        }
    }

    /// As `numpy.promote_types`.
    pub fn promote(self, other: Self) -> Self {
        let rank = |dtype: Self| (dtype.category(), dtype.bits());
        let (low, high) = if rank(self) <= rank(other) { (self, other) } else { (other, self) };
        match (low.category(), high.category()) {
            _ if low == high => high,
            (Category::Bool, _) | (Category::Complex, _) => high,
            (_, Category::Complex) if low.inexact() == Float64 => Complex128,
            (_, Category::Complex) => high,
            (Category::Integer, Category::Float) if low.inexact().bits() > high.bits() => {
                low.inexact()
            }
            (Category::Float, _) if low.bits() == high.bits() => Float32,
            (_, Category::Float) => high,
            _ if low.is_unsigned() == high.is_unsigned() => high,
            _ if low.is_unsigned() && low.bits() < high.bits() => high,
            _ => match high.bits() {
                8 => Int16,
                16 => Int32,
                32 => Int64,
                _ => Float64,
            },
        }
    }

    /// Combines with a Python scalar of type `scalar`, whose width does not count.
    pub fn promote_scalar(self, scalar: Self) -> Self {
        match scalar.category() {
            category if category <= self.category() => self,
            Category::Complex if self.is_inexact() => self.promote(Complex64),
            Category::Complex => Complex128,
            Category::Float => Float64,
            _ => Int64,
        }
    }
}
