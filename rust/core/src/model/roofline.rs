//! How long a kernel takes on a device that is described by its rates.
//!
//! With rates alone it is the longer of the arithmetic and the memory traffic, plus a launch. An
//! [`Efficiency`] says how much of those rates each kind of kernel attains.

use super::times::{TimeSource, duration};
use crate::Result;
use crate::graph::{DType, Graph, Kernel, KernelKind, NodeId};
use crate::units::{Bytes, LIMIT, Nanos};

/// How many times faster the cache is than memory. Only its size is fitted.
const CACHE_SPEED: f64 = 4.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Roofline {
    pub launch_ns: Nanos,
    /// FLOPs per second for the dtypes that have a rate of their own.
    pub flops_by_dtype: Vec<(DType, f64)>,
    pub flops: f64,
    pub bytes_per_second: f64,
    pub efficiency: Efficiency,
}

/// A constant that is `None` changes nothing, so by default rates are taken as written.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
pub struct Efficiency {
    /// The share of the rate that a large matrix product attains: in 32 bits or more, and in fewer.
    pub wide: Option<f64>,
    pub narrow: Option<f64>,
    /// The peak rate of TF32 over that of `float32`. It is attained as a narrow one is.
    pub tf32: Option<f64>,
    /// The speed of these kernels over a matrix product's.
    pub convolution: Option<f64>,
    pub attention: Option<f64>,
    /// The share of the `float32` rate for kernels that cannot use tensor cores.
    pub depthwise: Option<f64>,
    pub elementwise: Option<f64>,
    /// Idle processors cost a product as much as this many more results would.
    pub fill: Option<f64>,
    /// The share of the bandwidth that one pass over dense tensors attains.
    pub bandwidth: Option<f64>,
    /// The speed of these kernels over such a pass.
    pub strided: Option<f64>,
    pub reduction: Option<f64>,
    /// How much counts of the copies that a framework makes around a kernel.
    pub copies: Option<f64>,
    /// How many more passes a convolution on tensor cores makes if its channels come first.
    pub relayout: Option<f64>,
    /// The bytes that a kernel other than a product finds in the cache.
    pub cache: Option<f64>,
    /// Arithmetic and traffic hide each other only in part: this much of the square of the shorter is
    /// added to that of the longer.
    pub overlap: Option<f64>,
    /// The speed of all kernels under the `eager` runtime, if these constants were fitted under another.
    pub eager: Option<f64>,
    /// The expected relative error where `wide` or `narrow` was fitted to this very device.
    pub wide_error: Option<f64>,
    pub narrow_error: Option<f64>,
    /// The same where the constants come from similar devices.
    pub error: Option<f64>,
}

/// One device's part of a node: of its arithmetic, and of its traffic.
#[derive(Clone, Copy, PartialEq)]
pub struct Portion {
    pub flops: f64,
    pub traffic: f64,
}

impl Portion {
    pub const ALL: Self = Self { flops: 1.0, traffic: 1.0 };
    pub const NOTHING: Self = Self { flops: 0.0, traffic: 0.0 };
}

#[inline]
pub(super) fn part(amount: u64, share: f64) -> u64 {
    if share == 1.0 { amount } else { (amount as f64 * share).round() as u64 }
}

impl Roofline {
    /// The most by which a part of the node can be faster than its share, by fitting in the cache.
    pub fn greatest_gain(&self, graph: &Graph, node: NodeId) -> f64 {
        let is_cached = self.efficiency.cache.is_some() && !graph.kernel(node).kind.is_product();
        if is_cached { CACHE_SPEED } else { 1.0 }
    }

    /// One pass over dense tensors of so many bytes in all.
    pub fn streaming_time(&self, traffic: Bytes) -> Nanos {
        let bandwidth = self.bytes_per_second * self.efficiency.bandwidth.unwrap_or(1.0);
        Nanos(duration(traffic.0, bandwidth).min(LIMIT.into()) as u64)
    }

    fn rate(&self, dtype: DType) -> f64 {
        self.flops_by_dtype
            .iter()
            .find(|(other, _)| *other == dtype)
            .map_or(self.flops, |own| own.1)
    }

    /// The peak rate of a product, and whether it is a narrow one. A type with no rate of its own is widened.
    fn peak(&self, dtype: DType, kernel: Kernel) -> (f64, bool) {
        let (rate, single) = (self.rate(dtype), self.rate(DType::Float32));
        match self.efficiency.tf32 {
            Some(gain) if kernel.allows_tf32 && dtype == DType::Float32 => (gain * single, true),
            _ => (rate, dtype.bits() < 32 && rate > single),
        }
    }

    /// Without its launch, and in nanoseconds that may overflow.
    pub fn time(
        &self,
        graph: &Graph,
        node: NodeId,
        is_eager: bool,
        portion: Portion,
    ) -> Result<u128> {
        let (work, dtype, own) = (graph.work(node)?, graph.compute_dtype(node), &self.efficiency);
        let mut flops = part(work.flops.unwrap_or(0), portion.flops);
        let mut bytes = part(work.traffic_bytes.0, portion.traffic);
        if *own == Efficiency::default() {
            return Ok(
                duration(flops, self.rate(dtype)).max(duration(bytes, self.bytes_per_second))
            );
        }
        let (kernel, share) = (graph.kernel(node), |constant: Option<f64>| constant.unwrap_or(1.0));
        let (peak, is_narrow) = self.peak(dtype, kernel);
        let attained = peak * share(if is_narrow { own.narrow } else { own.wide });
        let on_plain_cores = |constant: Option<f64>| {
            constant.map_or(attained, |share| share * peak.min(self.rate(DType::Float32)))
        };
        let (rate, streaming) = match kernel.kind {
            KernelKind::Matmul => (attained, 1.0),
            KernelKind::Convolution => (attained * share(own.convolution), 1.0),
            KernelKind::Attention => (attained * share(own.attention), 1.0),
            KernelKind::Depthwise => (on_plain_cores(own.depthwise), 1.0),
            KernelKind::Elementwise => (on_plain_cores(own.elementwise), 1.0),
            KernelKind::Strided => (on_plain_cores(own.elementwise), share(own.strided)),
            KernelKind::Reduction => (on_plain_cores(own.elementwise), share(own.reduction)),
        };

        let scaled =
            |amount: u64, factor: Option<f64>| (amount as f64 * factor.unwrap_or(0.0)) as u64;
        if kernel.kind.is_product() {
            let results = graph.results(node).first().and_then(|&result| graph.elements(result));
            flops =
                flops.saturating_add(scaled(flops / results.unwrap_or(u64::MAX).max(1), own.fill));
        } else {
            bytes -= scaled(bytes.min(scaled(1, own.cache)), Some(1.0 - 1.0 / CACHE_SPEED));
        }
        if kernel.channels_first && is_narrow {
            bytes = bytes.saturating_add(scaled(bytes, own.relayout));
        }
        bytes =
            bytes.saturating_add(scaled(part(kernel.copied_bytes.0, portion.traffic), own.copies));

        let bandwidth = self.bytes_per_second * share(own.bandwidth) * streaming;
        let speed = share(own.eager.filter(|_| is_eager));
        let (a, b) = (duration(flops, rate * speed), duration(bytes, bandwidth * speed));
        let (longer, shorter) = (a.max(b), a.min(b));
        let [long, short] = [longer, shorter].map(|time| time as f64 * time as f64);
        Ok(own.overlap.map_or(longer, |weight| (long + weight * short).sqrt().ceil() as u128))
    }

    /// Where the node's time comes from, and its expected relative error.
    pub fn source(&self, graph: &Graph, node: NodeId) -> (TimeSource, f64) {
        let (own, kernel) = (&self.efficiency, graph.kernel(node));
        let fitted = match self.peak(graph.compute_dtype(node), kernel) {
            _ if !kernel.kind.is_product() => own.wide_error.or(own.narrow_error),
            (_, true) => own.narrow_error,
            (_, false) => own.wide_error,
        };
        match (fitted, own.error) {
            (Some(error), _) => (TimeSource::Fitted, error),
            (None, Some(error)) => (TimeSource::Inferred, error),
            (None, None) => (TimeSource::Given, 0.0),
        }
    }
}
