//! What decides how near a node comes to a device's peak rates. The fingerprint covers none of it.

use super::*;

named! {
    /// - `Matmul`: a product of matrices.
    /// - `Depthwise`: a convolution in which no channel meets another.
    /// - `Elementwise`: one pass over dense tensors of one layout.
    /// - `Strided`: a pass that broadcasts, gathers or changes the layout.
    /// - `Reduction`: also a norm, a softmax or a pool.
    KernelKind, "kind of kernel", Graph:
    Matmul = "product",
    Convolution = "convolution",
    Depthwise = "depthwise",
    Attention = "attention",
    Elementwise = "elementwise",
    Strided = "strided",
    Reduction = "reduction",
}

impl KernelKind {
    /// Whether tensor cores can run it.
    pub fn is_product(self) -> bool {
        matches!(self, Self::Matmul | Self::Convolution | Self::Attention)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kernel {
    pub kind: KernelKind,
    /// The traffic of what the framework adds around it, such as a dense copy of an operand.
    #[serde(default, skip_serializing_if = "is_default")]
    pub copied_bytes: Bytes,
    /// Of the node's FLOPs, those that a causal mask spares.
    #[serde(default, skip_serializing_if = "is_default")]
    pub masked_flops: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub channels_first: bool,
    /// Whether the framework lets a card round its `float32` operands to TF32.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allows_tf32: bool,
    /// The Python code around it, such as a quantized layer's, as so many further dispatches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub extra_dispatches: u8,
}

impl Graph {
    /// As the importer described it, or else as its operation suggests.
    pub fn kernel(&self, node: NodeId) -> Kernel {
        let stated = self.detail(node).and_then(|detail| detail.kernel);
        stated.unwrap_or_else(|| Kernel {
            kind: match (self.role(node), self.op(node)) {
                (Some(Role::Elementwise), _) | (_, Op::Copy) => KernelKind::Elementwise,
                (Some(Role::Reduction), _) | (_, Op::Fused(_)) => KernelKind::Reduction,
                _ => KernelKind::Matmul,
            },
            copied_bytes: Bytes::ZERO,
            masked_flops: 0,
            channels_first: false,
            allows_tf32: false,
            extra_dispatches: 0,
        })
    }
}
