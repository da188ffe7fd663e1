//! Models split over several files. Each shard is a whole GGUF; only the first has the model's metadata.

use std::io::Read;
use std::path::Path;

use super::{FileFault, GgufError, Header};

/// A file name of the form `PREFIX-00002-of-00003.gguf`.
pub(crate) struct ShardName<'a> {
    pub(crate) prefix: &'a str,
    pub(crate) count: u64,
}

impl<'a> ShardName<'a> {
    pub(crate) fn parse(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (prefix, number) = rest.rsplit_once('-')?;
        let digits = |text: &str| text.parse().ok().filter(|_| text.len() == 5);
        digits(number).and(digits(count)).map(|count| ShardName { prefix, count })
    }

    /// The name of the shard at `index`, counted from 0 as `split.no` is.
    pub(crate) fn shard(&self, index: u64) -> String {
        format!("{}-{:05}-of-{:05}.gguf", self.prefix, index + 1, self.count)
    }
}

/// The index of this shard and the number of shards. A merged file keeps the keys, with a count of 0.
fn position(header: &Header) -> Result<(u64, u64), GgufError> {
    match header.metadata.integer("split.count")? {
        Some(count @ 2..) => Ok((header.metadata.integer("split.no")?.unwrap_or(0), count)),
        _ => Ok((0, 1)),
    }
}

impl Header {
    /// The header that describes the model at `path`: that of the first shard beside it, if it is a later one.
    pub fn open(path: &Path) -> Result<Header, GgufError> {
        first_shard(Header::open_exactly(path)?)
    }

    /// Reads a header from a stream, and little more. `name` stands for it in errors.
    pub fn read(stream: impl Read, name: &Path) -> Result<Header, GgufError> {
        first_shard(Header::from_stream(stream, name).map_err(|fault| fault.at(name))?)
    }
}

fn first_shard(header: Header) -> Result<Header, GgufError> {
    if position(&header)?.0 == 0 { Ok(header) } else { sibling(&header, 0) }
}

pub(super) fn later_shards(first: &Header) -> Result<Vec<Header>, GgufError> {
    (1..position(first)?.1).map(|index| sibling(first, index)).collect()
}

/// The shards are in order, and hold `found` tensors.
pub(super) fn check_whole(shards: &[Header], found: usize) -> Result<(), GgufError> {
    let first = &shards[0];
    for (index, shard) in (0..).zip(shards) {
        let (own, count) = position(shard)?;
        if (own, count) != (index, shards.len() as u64) {
            let why =
                format!("this is shard {} of {count}, but the model has {} files", own.saturating_add(1), shards.len());
            return Err(FileFault::Split(why).at(&shard.path));
        }
    }
    match first.metadata.integer("split.tensors.count")? {
        Some(stated) if position(first)?.1 > 1 && stated != found as u64 => {
            let why = format!("split.tensors.count is {stated}, but the shards hold {found} tensors");
            Err(FileFault::Split(why).at(&first.path))
        }
        _ => Ok(()),
    }
}

fn sibling(known: &Header, index: u64) -> Result<Header, GgufError> {
    let (own, count) = position(known)?;
    let refuse = |why: String| {
        let why = format!("this is shard {} of {count} of a split model, and {why}", own.saturating_add(1));
        FileFault::Split(why).at(&known.path)
    };
    let Some(name) = known.path.file_name().and_then(|name| ShardName::parse(name.to_str()?)) else {
        let wanted = ShardName { prefix: "NAME", count }.shard(index);
        return Err(refuse(format!("its name does not lead to {wanted}")));
    };
    let name = ShardName { count, ..name }.shard(index);
    match Header::open_exactly(&known.path.with_file_name(&name)) {
        Err(GgufError::File { fault: FileFault::NotFound, .. }) => Err(refuse(format!("{name} is not beside it"))),
        Ok(shard) if position(&shard)? != (index, count) => {
            Err(refuse(format!("the split.no or split.count in {name} does not match its name")))
        }
        result => result,
    }
}
