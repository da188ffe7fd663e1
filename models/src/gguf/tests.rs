//! Files that are whole, cut, damaged and split.

use std::fs;
use std::io::{self, Read};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::{NamedTempFile, tempdir};

use super::*;

fn sample() -> Writer {
    let mut writer = Writer::default();
    writer.set("byte", 7u8).set("wide", 1u64 << 40).set("negative", -3i16).set("real", 0.5f32).set("flag", true);
    writer.set("text", "héllo").set("words", vec!["a", "", "bc"]).set("flags", vec![true, false]);
    writer.set_tensor("first", &[3], 0, vec![1; 12]).set_tensor("other", &[32, 16], 8, vec![2; 544]);
    writer
}

fn bytes_of(writer: &Writer) -> Vec<u8> {
    let file = NamedTempFile::new().unwrap();
    writer.write(file.path()).unwrap();
    fs::read(file.path()).unwrap()
}

fn open(bytes: &[u8]) -> Result<Gguf, GgufError> {
    let file = NamedTempFile::new().unwrap();
    fs::write(file.path(), bytes).unwrap();
    Gguf::open(file.path())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, GgufError>, phrase: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(phrase), "{message:?} lacks {phrase:?}");
}

/// The sample, with `patch` written `skip` bytes after the first occurrence of `landmark`.
fn patched(landmark: &str, skip: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = bytes_of(&sample());
    let start = bytes.windows(landmark.len()).position(|window| window == landmark.as_bytes()).unwrap() + skip;
    bytes[start..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[test]
fn what_is_written_is_read_back() {
    let file = open(&bytes_of(&sample())).unwrap();
    let metadata = file.metadata();
    assert_eq!(metadata.integer("byte").unwrap(), Some(7));
    assert_eq!(metadata.integer("wide").unwrap(), Some(1 << 40));
    assert_eq!(metadata.integer("absent").unwrap(), None);
    assert_eq!(metadata.float("negative").unwrap(), Some(-3.0));
    assert_eq!(metadata.boolean("flag").unwrap(), Some(true));
    assert_eq!(metadata.string("text").unwrap(), Some("héllo"));
    assert_eq!(metadata.integers("flags").unwrap(), Some(vec![1, 0]));
    assert_eq!(metadata.strings("words").unwrap().unwrap(), [&b"a"[..], b"", b"bc"]);
    assert_eq!(serde_json::to_string(metadata.get("words").unwrap()).unwrap(), r#"["a","","bc"]"#);
    assert_eq!(
        file.tensors()[1],
        Tensor { name: "other".into(), dims: vec![32, 16], type_id: 8, data: vec![2; 544].into() }
    );
    assert_eq!(bytes_of(&Writer::from(&file)), bytes_of(&sample()));
    assert_eq!(open(&patched("GGUF", 4, &[2])).unwrap().metadata(), metadata);
}

#[test]
fn a_value_of_the_wrong_type_names_its_key() {
    let file = open(&bytes_of(&sample())).unwrap();
    assert_refused(file.metadata().integer("negative"), "key negative should be a non-negative integer, but is -3");
    assert_refused(file.metadata().integer("real"), "the float 0.5");
    assert_refused(file.metadata().integers("byte"), "should be an array");
    assert_refused(file.metadata().strings("flags"), "[true, false]");
}

#[test]
fn a_file_cut_anywhere_is_truncated() {
    let whole = bytes_of(&sample());
    for size in 0..whole.len() {
        assert_refused(open(&whole[..size]), "truncated");
    }
}

#[test]
fn other_files_are_told_apart() {
    assert_refused(Gguf::open(Path::new("no/such.gguf")), "no such file");
    assert_refused(Gguf::open(tempdir().unwrap().path()), "is a folder");
    assert_refused(open(b"{\"json\": true}"), "not a GGUF");
    assert_refused(open(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer");
    assert_refused(open(b"\x02\0\0\0\0\0\0\0{}"), "safetensors");
    assert_refused(open(&patched("GGUF", 4, &3u32.to_be_bytes())), "big-endian");
    assert_refused(open(&patched("GGUF", 4, &[1])), "version 1");
}

#[test]
fn impossible_headers_are_refused() {
    let huge = &u64::MAX.to_le_bytes();
    assert_refused(open(&patched("GGUF", 8, huge)), "tensors, above the limit");
    assert_refused(open(&patched("GGUF", 16, huge)), "keys, above the limit");
    assert_refused(open(&patched("text", 8, huge)), "\"text\" has a length");
    assert_refused(open(&patched("flags", 13, huge)), "\"flags\" has a length");
    assert_refused(open(&patched("byte", 4, &[13])), "unknown value type 13");
    assert_refused(open(&patched("wide", 0, b"byte")), "key \"byte\" appears twice");
    assert_refused(open(&patched("other", 0, b"first")), "tensor \"first\" appears twice");
    assert_refused(open(&patched("other", 5, &[5])), "5 dimensions");
    assert_refused(open(&patched("other", 9, &[33])), "do not fill Q8_0 blocks");
    assert_refused(open(&patched("other", 17, huge)), "impossibly large");
    assert_refused(open(&patched("other", 29, &[33])), "not a multiple of 32");
    assert_refused(open(&patched("other", 29, &(u64::MAX - 31).to_le_bytes())), "truncated");
    assert_refused(open(&bytes_of(sample().set("general.alignment", 0u32))), "general.alignment is 0");

    let mut nested = patched("byte", 4, &[9])[..40].to_vec();
    nested.extend([9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(100));
    assert_refused(open(&nested), "nested more than 8 deep");
}

#[test]
fn a_tensor_of_an_unknown_type_has_no_data() {
    let file = open(&patched("other", 25, &[200])).unwrap();
    assert_eq!((type_name(file.tensors()[1].type_id).as_str(), file.tensors()[1].data.len()), ("unknown type 200", 0));
}

#[test]
fn a_stream_is_read_only_as_far_as_its_header() {
    let bytes = bytes_of(sample().set("long", vec!["word"; 50_000]));
    let header = Header::read(bytes.as_slice().chain(io::repeat(0)), Path::new("pipe")).unwrap();
    assert_eq!(header.metadata.strings("long").unwrap().unwrap().len(), 50_000);
    assert_refused(Header::read(&bytes[..200_000], Path::new("pipe")), "pipe: truncated");
}

#[test]
fn any_shard_opens_the_whole_model() {
    let folder = tempdir().unwrap();
    let path = |index: u16| folder.path().join(format!("m-0000{}-of-00003.gguf", index + 1));
    let shard = |index: u16| {
        let mut writer = Writer::default();
        writer.set("split.no", index).set("split.count", 3u16).set("split.tensors.count", 2);
        if index > 0 {
            writer.set_tensor(&format!("t{index}"), &[1], 0, vec![index as u8; 4]);
        }
        writer
    };
    (0..3).for_each(|index| shard(index).write(&path(index)).unwrap());
    for index in 0..3 {
        let file = Gguf::open(&path(index)).unwrap();
        assert_eq!(file.path(), path(0));
        assert_eq!(file.tensors().iter().map(|tensor| tensor.data[0]).collect::<Vec<_>>(), [1, 2]);
    }

    shard(2).remove_tensor("t2").write(&path(2)).unwrap();
    assert_refused(Gguf::open(&path(0)), "split.tensors.count is 2");
    shard(1).write(&path(2)).unwrap();
    assert_refused(Gguf::open(&path(0)), "does not match its name");
    fs::remove_file(path(0)).unwrap();
    assert_refused(Gguf::open(&path(1)), "m-00001-of-00003.gguf is not beside it");
    assert_refused(open(&bytes_of(&shard(1))), "NAME-00001-of-00003.gguf");
    assert_eq!(open(&bytes_of(shard(1).set("split.count", 0u16))).unwrap().tensors().len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_header_is_refused_or_wholly_usable(damage in prop::collection::vec((4..340usize, any::<u8>()), 1..4)) {
        let mut bytes = bytes_of(&sample());
        damage.into_iter().for_each(|(place, byte)| bytes[place] = byte);
        if let Ok(file) = open(&bytes) {
            for (_, value) in file.metadata().iter() {
                if let Value::Array(array) = value {
                    prop_assert_eq!(array.iter().count(), array.len());
                }
            }
        }
    }
}
