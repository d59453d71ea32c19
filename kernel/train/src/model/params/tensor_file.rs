//! Reads and writes safetensors files a tensor at a time, so that no model is ever whole in memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hasher;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Error, Tensor};
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;
use twox_hash::XxHash64;

use crate::core::atomic_file::{partial_file, replace};
use crate::core::host_memory;
use crate::{Result, refuse};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const HASHED_BYTES_AT_ONCE: usize = 1 << 20;

pub(crate) type Shapes = BTreeMap<String, Vec<usize>>;

/// An open file. It can still be read after another has taken its name.
pub(crate) struct TensorFile {
    pub(crate) path: PathBuf,
    file: File,
    data_start: u64,
    pub(crate) tensors: BTreeMap<String, TensorInfo>,
}

impl TensorFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let read_header = || -> Result<(u64, Metadata)> {
            let file_length = file.metadata()?.len();
            let mut length = [0; 8];
            file.read_exact_at(&mut length, 0)?;
            let length = u64::from_le_bytes(length);
            if length > MAX_HEADER_BYTES.min(file_length) {
                refuse!("it has no header");
            }
            let mut header = vec![0; length as usize];
            file.read_exact_at(&mut header, 8)?;
            let header: Metadata = serde_json::from_slice(&header).map_err(Error::msg)?;
            let expected = (8 + length).saturating_add(header.data_len() as u64);
            if expected != file_length {
                refuse!("it has {file_length} bytes, where its header needs {expected}");
            }
            Ok((8 + length, header))
        };
        let (data_start, header) =
            read_header().or_else(|error| refuse!("{} is not a whole safetensors file ({error})", path.display()))?;
        let tensors = header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        Ok(Self { path: path.to_owned(), file, data_start, tensors })
    }

    pub(crate) fn shapes(&self) -> Shapes {
        self.tensors.iter().map(|(name, info)| (name.clone(), info.shape.clone())).collect()
    }

    /// Reads a tensor in its stored type. With `rows`, it reads only that part of dimension 0.
    pub(crate) fn read(&self, name: &str, rows: Option<Range<usize>>) -> Result<Tensor> {
        let Some(info) = self.tensors.get(name) else { refuse!("{} has no {name}", self.path.display()) };
        let dtype = DType::try_from(info.dtype)?;
        let mut shape = info.shape.clone();
        let mut start = self.data_start + info.data_offsets.0 as u64;
        if let Some((rows, (first, rest))) = rows.zip(shape.split_first_mut()) {
            start += (rows.start * rest.iter().product::<usize>() * dtype.size_in_bytes()) as u64;
            *first = rows.len();
        }
        let tensor = Tensor::zeros(shape, dtype, &Device::Cpu)?;
        host_memory::write(&tensor, |bytes: &mut [u8]| self.file.read_exact_at(bytes, start))?
            .or_else(|error| refuse!("cannot read {name} from {}: {error}", self.path.display()))?;
        Ok(tensor)
    }

    /// Returns a hash of a tensor's stored bytes.
    pub(crate) fn hash(&self, name: &str) -> Result<u64> {
        let (start, end) = self.tensors[name].data_offsets;
        let mut hasher = XxHash64::with_seed(0);
        let mut buffer = vec![0; HASHED_BYTES_AT_ONCE.min(end - start)];
        for offset in (start..end).step_by(HASHED_BYTES_AT_ONCE) {
            let part = &mut buffer[..HASHED_BYTES_AT_ONCE.min(end - offset)];
            self.file.read_exact_at(part, self.data_start + offset as u64)?;
            hasher.write(part);
        }
        Ok(hasher.finish())
    }
}

/// Writes a file under a temporary name. Its tensors must be added in the order of their names.
pub(crate) struct TensorWriter {
    file: tempfile::NamedTempFile,
    path: PathBuf,
    dtype: DType,
}

impl TensorWriter {
    /// Makes the folder too.
    pub(crate) fn create(path: &Path, shapes: &Shapes, dtype: DType) -> Result<Self> {
        let mut header = BTreeMap::from([("__metadata__", json!({"format": "pt"}))]);
        let mut end = 0;
        for (name, shape) in shapes {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.size_in_bytes();
            let stored = safetensors::Dtype::from(dtype);
            header.insert(name, json!({"dtype": stored, "shape": shape, "data_offsets": [start, end]}));
        }
        let mut header = serde_json::to_vec(&header).map_err(Error::wrap)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = partial_file(path)?;
        file.as_file_mut().write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
        Ok(Self { file, path: path.to_owned(), dtype })
    }

    pub(crate) fn add(&mut self, tensor: &Tensor) -> Result<()> {
        let tensor = tensor.detach().to_dtype(self.dtype)?.to_device(&Device::Cpu)?.contiguous()?;
        Ok(host_memory::read(&tensor, |bytes| self.file.as_file_mut().write_all(bytes))??)
    }

    /// Gives the file its name, in place of any older one.
    pub(crate) fn finish(self) -> Result<()> {
        replace(self.file, &self.path)
    }
}
