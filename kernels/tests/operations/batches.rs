//! The batches that a back end refuses. Threads write to the caches unchecked, so no caller may get one past it.

use candor_kernels::{Attention, CacheId, Compressor};

use super::attention::cache;
use super::*;

/// A window of tokens in the first group, and entries in the second.
fn compressed_caches(ratio: usize) -> [KvCache; 2] {
    let window = KvCache { latent: true, window: Some(8), ..cache(1, 32) };
    let compressor = Some(Compressor { ratio, overlaps: false, bias: vec![0.0; ratio * 32].into(), state_group: 0 });
    [window.clone(), KvCache { id: CacheId(1), group: 1, window: None, compressor, ..window }]
}

fn tables(groups: &[&[u32]]) -> Vec<Vec<PageId>> {
    groups.iter().map(|pages| pages.iter().copied().map(PageId).collect()).collect()
}

/// What the CPU and the reference, which must agree, say against a batch.
fn refusal(caches: &[KvCache], chunks: &[Chunk]) -> Option<String> {
    let layout = layout(caches);
    let reference: Box<dyn Backend> = Box::new(Reference::new(allocation(&layout, KvType::F16)).unwrap());
    let [cpu, reference] = [tier(Tier::best(), 2, &layout, KvType::F16), reference].map(|mut backend| {
        let refusal = backend.begin(chunks).err().map(|error| error.to_string());
        backend.write(X, 1, &[1.0; MOST_TOKENS]);
        assert_eq!(read(backend.as_mut(), X).is_empty(), refusal.is_some(), "a refused batch leaves no rows");
        refusal
    });
    assert_eq!(cpu, reference);
    cpu
}

#[track_caller]
fn assert_refused(caches: &[KvCache], chunks: &[Chunk], reason: &str) {
    let refusal = refusal(caches, chunks).expect("the batch is refused");
    assert!(refusal.contains(reason), "{refusal}");
}

#[test]
fn chunks_may_share_the_pages_that_they_read_but_not_those_that_they_write() {
    let (caches, [a, b, looped]) = ([cache(1, 32)], [[0, 1], [0, 2], [3, 3]].map(|pages| tables(&[&pages])));
    assert_eq!(refusal(&caches, &[chunk(0, 32, 5, &a), chunk(1, 32, 5, &b)]), None);
    assert_refused(&caches, &[chunk(0, 32, 5, &a), chunk(1, 32, 5, &a)], "writes to page 1 of group 0");
    assert_refused(&caches, &[chunk(0, 31, 5, &a), chunk(1, 31, 5, &b)], "writes to page 0 of group 0");
    assert_refused(&caches, &[chunk(0, 0, 64, &looped)], "writes to page 3 of group 0");
}

#[test]
fn a_compressors_entries_and_state_have_one_writer() {
    let (caches, first) = (compressed_caches(4), tables(&[&[0, 1], &[0, 1]]));
    let beside =
        |start, other: &[&[u32]]| refusal(&caches, &[chunk(0, 32, 5, &first), chunk(1, start, 5, &tables(other))]);
    assert_eq!(beside(32, &[&[0, 2], &[0, 2]]), None);
    assert!(beside(32, &[&[0, 2], &[0, 1]]).unwrap().contains("page 1 of group 1"));
    // The first chunk goes on from the state in page 0, which this one would overwrite.
    assert!(beside(0, &[&[0], &[2]]).unwrap().contains("page 0 of group 0"));

    // With 64 tokens to an entry, every other place in a block table is no page.
    let [a, b] = [1, 2].map(|own| tables(&[&[own + 2, own], &[u32::MAX, own]]));
    assert_eq!(refusal(&compressed_caches(64), &[chunk(0, 0, 64, &a), chunk(1, 0, 64, &b)]), None);
    let odd = layout(&compressed_caches(48));
    assert!(cpu::backend(Tier::best(), &ThreadPool::new(1).unwrap(), allocation(&odd, KvType::F16)).is_err());
}

#[test]
fn a_batch_keeps_to_the_limits_and_holds_a_sequence_once() {
    let (caches, [a, b, outside]) = ([cache(1, 32)], [0, 1, PAGES as u32].map(|page| tables(&[&[page]])));
    for (chunks, reason) in [
        (&[chunk(3, 0, 1, &a), chunk(3, 0, 1, &b)][..], "holds sequence 3 twice"),
        (&[chunk(LIMITS.sequences, 0, 1, &a)], "has sequence 8"),
        (&[chunk(0, 0, MOST_TOKENS + 1, &a)], "has 257 tokens"),
        (&[], "has 0 tokens"),
        (&[chunk(0, 0, 1, &a), chunk(1, 0, 0, &b)], "a chunk has 0 tokens"),
        (&[Chunk { outputs: 2, ..chunk(0, 0, 1, &a) }], "and 2 outputs"),
        (&[chunk(0, usize::MAX, 1, &a)], "beyond what the kernels count to"),
        (&[chunk(0, 0, 33, &a)], "does not reach position 32"),
        (&[chunk(0, 0, 1, &[])], "no block table for group 0"),
        (&[chunk(0, 0, 1, &outside)], "outside its pool of 128 pages"),
    ] {
        assert_refused(&caches, chunks, reason);
    }
}

#[test]
fn a_store_goes_where_the_batch_began_whatever_the_caller_does_with_its_tables() {
    let (cache, mut table) = (cache(1, 32), tables(&[&[4]]));
    let mut backend = tier(Tier::best(), 2, &layout(std::slice::from_ref(&cache)), KvType::F16);
    backend.begin(&[chunk(0, 0, 1, &table)]).unwrap();
    table[0][0] = PageId(5);
    backend.write(X, 32, &[2.0; 32]);
    backend.store_kv(&cache, X, X);
    let found = [4, 5].map(|page| {
        backend.attend(&[chunk(0, 0, 1, &tables(&[&[page]]))], &Attention::plain(1, 32), &cache, X, None, OUT);
        read(backend.as_mut(), OUT)[0].round()
    });
    assert_eq!(found, [2.0, 0.0]);
}
