//! Tensors as a file describes them, and the size of every ggml type, whether or not candor can compute with it.

use bytes::Bytes;

/// A tensor and its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    /// Innermost first.
    pub dims: Vec<usize>,
    pub type_id: u32,
    /// A slice of the mapping; empty if the type id is unknown.
    pub data: Bytes,
}

/// A row of a header's tensor table.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub name: String,
    /// Innermost first. Their product does not overflow.
    pub dims: Vec<usize>,
    pub type_id: u32,
    /// The size in bytes, if the type id is known.
    pub size: Option<usize>,
}

impl TensorInfo {
    /// Works out the size. The error is a noun phrase for what is wrong with the shape.
    pub(crate) fn new(name: String, dims: Vec<usize>, type_id: u32) -> Result<TensorInfo, String> {
        let too_large = || format!("the impossibly large shape {dims:?}");
        let elements = dims.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim)).ok_or_else(too_large)?;
        let row = dims.first().copied().unwrap_or(1);
        let size = match layout(type_id) {
            None => None,
            Some((name, block, _)) if !row.is_multiple_of(block) => {
                return Err(format!("rows of {row} values, which do not fill {name} blocks of {block}"));
            }
            Some((_, block, bytes)) => Some((elements / block).checked_mul(bytes).ok_or_else(too_large)?),
        };
        Ok(TensorInfo { name, dims, type_id, size })
    }
}

/// ggml's name for a tensor type, such as `Q4_K`.
pub fn type_name(type_id: u32) -> String {
    layout(type_id).map_or_else(|| format!("unknown type {type_id}"), |(name, ..)| name.to_owned())
}

/// A type's name, values per block and bytes per block.
fn layout(type_id: u32) -> Option<(&'static str, usize, usize)> {
    Some(match type_id {
        0 => ("F32", 1, 4),
        1 => ("F16", 1, 2),
        2 => ("Q4_0", 32, 18),
        3 => ("Q4_1", 32, 20),
        6 => ("Q5_0", 32, 22),
        7 => ("Q5_1", 32, 24),
        8 => ("Q8_0", 32, 34),
        9 => ("Q8_1", 32, 36),
        10 => ("Q2_K", 256, 84),
        11 => ("Q3_K", 256, 110),
        12 => ("Q4_K", 256, 144),
        13 => ("Q5_K", 256, 176),
        14 => ("Q6_K", 256, 210),
        15 => ("Q8_K", 256, 292),
        16 => ("IQ2_XXS", 256, 66),
        17 => ("IQ2_XS", 256, 74),
        18 => ("IQ3_XXS", 256, 98),
        19 => ("IQ1_S", 256, 50),
        20 => ("IQ4_NL", 32, 18),
        21 => ("IQ3_S", 256, 110),
        22 => ("IQ2_S", 256, 82),
        23 => ("IQ4_XS", 256, 136),
        24 => ("I8", 1, 1),
        25 => ("I16", 1, 2),
        26 => ("I32", 1, 4),
        27 => ("I64", 1, 8),
        28 => ("F64", 1, 8),
        29 => ("IQ1_M", 256, 56),
        30 => ("BF16", 1, 2),
        34 => ("TQ1_0", 256, 54),
        35 => ("TQ2_0", 256, 66),
        39 => ("MXFP4", 32, 17),
        40 => ("NVFP4", 64, 36),
        41 => ("Q1_0", 128, 18),
        42 => ("Q2_0", 64, 18),
        43 => ("F8_E4M3", 1, 1),
        _ => return None,
    })
}
