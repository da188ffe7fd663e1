//! Small vocabularies made here, and the tokenizers crate's own pipeline as the oracle for the splitters.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer as _, SplitDelimiterBehavior};

use super::splitter::Splitter;
use super::*;
use TokenType::{Control, Normal, UserDefined};

/// Token `n` is byte `n`. The results of `merges` follow, then `extra`.
fn byte_level(pre: &str, merges: &[&str], extra: &[(&str, TokenType)]) -> Metadata {
    let bytes = (0..=255).map(|byte| alphabet::letter(byte).to_string());
    let normal = bytes.chain(merges.iter().map(|merge| merge.replace(' ', ""))).map(|text| (text, Normal));
    let tokens = normal.chain(extra.iter().map(|&(text, kind)| (text.to_owned(), kind)));
    let (texts, types): (Vec<_>, Vec<_>) = tokens.map(|(text, kind)| (text, kind as i32)).unzip();
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", pre).set("tokenizer.ggml.tokens", texts);
    metadata.set("tokenizer.ggml.token_type", types).set("tokenizer.ggml.merges", merges.to_vec());
    metadata
}

/// Earlier pieces have better scores, and runs of spaces share the worst.
fn sentence_piece() -> Metadata {
    let pieces = ["bc", "ab", "▁a", "▁abc", "▁▁", "▁▁▁", "▁▁▁▁", "▁", "a", "b", "c"];
    let mut tokens = vec![("<unk>".to_owned(), 2), ("<s>".into(), 3), ("</s>".into(), 3), ("<|user|>".into(), 4)];
    tokens.extend((0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6)));
    tokens.extend(pieces.map(|piece| (piece.to_owned(), 1)));
    let score =
        |(index, (text, _)): (usize, &(String, i32))| if text.starts_with("▁▁") { -1e9 } else { -(index as f32) };
    let scores: Vec<f32> = tokens.iter().enumerate().map(score).collect();
    let (texts, types): (Vec<_>, Vec<_>) = tokens.into_iter().unzip();
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "llama").set("tokenizer.ggml.tokens", texts);
    metadata.set("tokenizer.ggml.token_type", types).set("tokenizer.ggml.scores", scores);
    metadata
}

fn chat() -> Tokenizer {
    let extra = [
        ("<|im_start|>", Control),
        ("<|im_end|>", Normal),
        ("<|start|>", UserDefined),
        ("</assistant>", UserDefined),
        ("<｜User｜>", UserDefined),
        ("[INST]", UserDefined),
        ("<next>", UserDefined),
        ("§", Control),
        ("<think>", UserDefined),
        ("<tool_response>", UserDefined),
        ("<table>", UserDefined),
    ];
    let mut metadata = byte_level("llama-bpe", &["< |", "a a"], &extra);
    Tokenizer::new(metadata.set("tokenizer.chat_template", "<next><think><tool_response>")).unwrap()
}

const MARKERS: std::ops::Range<Token> = 258..266;

fn spelled(tokenizer: &Tokenizer, tokens: &[Token]) -> Vec<String> {
    tokens.iter().map(|&token| String::from_utf8_lossy(tokenizer.spelling(token)).into_owned()).collect()
}

fn pieces(metadata: &Metadata, text: &str) -> Vec<String> {
    let tokenizer = Tokenizer::new(metadata).unwrap();
    spelled(&tokenizer, &tokenizer.encode(text, true))
}

#[test]
fn gemma4_merges_in_the_order_listed_and_always_has_bos() {
    for (model, pre) in [("gemma4", "default"), ("llama", "gemma4")] {
        let mut metadata = sentence_piece();
        metadata.set("tokenizer.ggml.model", model).set("tokenizer.ggml.pre", pre);
        metadata.set("tokenizer.ggml.merges", vec!["a b", "b c", "▁ ▁"]);
        metadata.set("tokenizer.ggml.bos_token_id", 1u32).set("tokenizer.ggml.add_bos_token", false);
        assert_eq!(pieces(&metadata, "abc  a\n"), ["ab", "c", "  ", "a", "\n"]);
        assert!(Tokenizer::new(&metadata).unwrap().adds_bos());
    }
    assert_eq!(pieces(&sentence_piece(), "cabc"), [" ", "c", "a", "bc"]);
}

#[test]
fn a_closing_tag_that_is_only_html_ends_nothing() {
    let ends = |kind, template: &str| {
        let mut metadata = byte_level("gpt-2", &[], &[("</s>", kind), ("<end_of_turn>", UserDefined)]);
        let tokenizer = Tokenizer::new(metadata.set("tokenizer.chat_template", template)).unwrap();
        (tokenizer.end_tokens().to_vec(), tokenizer.piece(256).len())
    };
    assert_eq!(ends(UserDefined, ""), (vec![257], 4));
    assert_eq!([ends(UserDefined, "{{ m }}</s>"), ends(Control, "")], [(vec![256, 257], 0), (vec![256, 257], 0)]);
}

#[test]
fn characters_without_tokens_are_named_and_get_stand_ins() {
    let without = |mut metadata: Metadata, gaps: [usize; 2]| {
        let tokens = metadata.strings("tokenizer.ggml.tokens").unwrap().unwrap();
        let mut tokens: Vec<_> = tokens.into_iter().map(|text| str::from_utf8(text).unwrap().to_owned()).collect();
        gaps.into_iter().for_each(|gap| tokens[gap] = format!("gap{gap}"));
        Tokenizer::new(metadata.set("tokenizer.ggml.tokens", tokens)).unwrap()
    };
    let text = "a\x1d é😸";
    for tokenizer in [without(byte_level("gpt-2", &[], &[]), [0x1d, 0xf0]), without(sentence_piece(), [0x21, 0xf4])] {
        let unknown = tokenizer.unknown_characters(text);
        assert_eq!(Vec::from_iter(unknown.iter().copied()), ['\x1d', '😸']);
        assert_eq!(tokenizer.with_stand_ins(text.into(), &unknown), "a␝ é\u{fffd}");
    }
    assert!(chat().unknown_characters(text).is_empty());
}

fn words(pre: &PreTokenizer, texts: &[String]) -> Vec<String> {
    let (splitter, mut words) = (Splitter::of(pre), Vec::new());
    let mut keep = |word: &str| {
        words.push(word.to_owned());
        Ok(())
    };
    texts.iter().for_each(|text| splitter.split(text, &mut keep).unwrap());
    words
}

#[test]
fn the_alphabet_has_a_letter_for_every_byte() {
    assert!((0..=255).all(|byte| alphabet::byte(alphabet::letter(byte)) == Some(byte)));
    assert_eq!([b' ', b'\n', b'a', 0x7f, 0xad].map(alphabet::letter), ['Ġ', 'Ċ', 'a', 'ġ', 'Ń']);
}

#[test]
fn each_family_cuts_words_its_own_way() {
    let cut = |name| words(PreTokenizer::named(name).unwrap(), &["I'M getX(1234);\r\n  x中".into()]).join("|");
    assert_eq!(cut("gpt-2"), "I|'|M| getX|(|1234|);|\r\n | x中");
    assert_eq!(cut("smollm"), "I|'|M| getX|(|1|2|3|4|);|\r\n | x中");
    assert_eq!(cut("llama-bpe"), "I|'M| getX|(|123|4|);\r\n| | x中");
    assert_eq!(cut("qwen2"), "I|'M| getX|(|1|2|3|4|);\r\n| | x中");
    assert_eq!(cut("laguna"), "I|'M| getX|(|1|2|3|4|);|\r\n| | x中");
    assert_eq!(cut("gpt-4o"), "I'M| get|X|(|123|4|);\r\n| | x中");
    assert_eq!(cut("tekken"), "I|'M| get|X|(|1|2|3|4|);\r\n| | x中");
    assert_eq!(cut("deepseek-v3"), "I|'M| getX|(|123|4|);\r\n| | x|中");
}

#[test]
fn merges_go_by_rank_unless_the_family_takes_whole_words() {
    let metadata = |pre| byte_level(pre, &["b c", "a b"], &[("abc", Normal)]);
    assert_eq!(pieces(&metadata("gpt-2"), "abc"), ["a", "bc"]);
    assert_eq!(pieces(&metadata("llama-bpe"), "abc"), ["abc"]);
}

#[test]
fn qwen_composes_characters_unless_the_file_says_not_to() {
    let count = |metadata: &Metadata| pieces(metadata, "e\u{301}").len();
    assert_eq!(count(&byte_level("qwen2", &[], &[])), 2);
    assert_eq!(count(byte_level("qwen2", &[], &[]).set("tokenizer.ggml.normalizer.nfc", false)), 3);
    assert_eq!(count(&byte_level("gpt-2", &[], &[])), 3);
}

#[test]
fn sentence_piece_merges_by_score_and_falls_back_to_bytes() {
    let mut metadata = sentence_piece();
    assert_eq!(pieces(&metadata, "abc ab!"), [" abc", " ", "ab", "!"]);
    assert_eq!(pieces(&metadata, "      c"), ["    ", "   ", "c"]);
    assert_eq!(pieces(&metadata, "<s>a<|user|>\na"), ["<s>", " a", "<|user|>", " ", "\n", "a"]);
    assert_eq!(pieces(metadata.set("general.name", "Phi3"), "<s>\n<|user|>\n a"), ["<s>", " ", "\n", "<|user|>", " a"]);
    assert_eq!(pieces(metadata.set("tokenizer.ggml.add_space_prefix", false), "a<s>a a"), ["a", "<s>", "a", " a"]);

    let tokenizer = Tokenizer::new(&sentence_piece()).unwrap();
    assert_eq!((tokenizer.bos(), tokenizer.adds_bos(), tokenizer.end_tokens()), (Some(1), true, &[2][..]));
    assert_eq!(tokenizer.decode(&tokenizer.encode("<s>a</s>a", true), false), "a a");
}

#[test]
fn end_tokens_are_found_by_id_and_by_spelling() {
    let ends = |extra: &[(&str, TokenType)]| {
        let mut metadata = byte_level("gpt-2", &[], extra);
        let tokenizer = Tokenizer::new(metadata.set("tokenizer.ggml.eot_token_id", 256u32)).unwrap();
        assert!(tokenizer.end_tokens().iter().all(|&end| tokenizer.piece(end).is_empty()));
        spelled(&tokenizer, tokenizer.end_tokens())
    };
    assert_eq!(
        ends(&[("</assistant>", UserDefined), ("<|end|>", Control), ("</s>", Normal)]),
        ["</assistant>", "<|end|>"]
    );
    let harmony = [("<|return|>", Control), ("<|end|>", Control), ("<|call|>", Control)];
    assert_eq!(ends(&harmony), ["<|return|>", "<|call|>"]);
    assert_eq!(Tokenizer::new(&byte_level("gpt-4o", &[], &harmony)).unwrap().piece(257), b"<|end|>");
}

#[test]
fn ollamas_blobs_get_their_familys_settings() {
    const TEXT: &str = "HTMLParser's 12345";
    let padding: Vec<_> = (256..128009).map(|n| format!("[{n}]")).collect();
    let llama3: Vec<_> = padding.iter().map(|text| (text.as_str(), Normal)).chain([("<|eot_id|>", Control)]).collect();
    for (architecture, extra, pre) in
        [("gptoss", &[][..], "gpt-4o"), ("mistral3", &[], "tekken"), ("llama", &llama3, "llama-bpe")]
    {
        let merges: &[_] = if extra.is_empty() { &["r '", "1 2", "3 4"] } else { &[] };
        let (mut blob, usual) = (byte_level("default", merges, extra), byte_level(pre, merges, extra));
        let [blob, usual] =
            [&*blob.set("general.architecture", architecture), &usual].map(|m| Tokenizer::new(m).unwrap());
        assert_eq!((blob.encode(TEXT, false), blob.adds_bos()), (usual.encode(TEXT, false), usual.adds_bos()));
    }
    // In any other file, `default` is a pattern of its own, which takes digits in threes and apart from the space.
    let mut other = byte_level("default", &["Ġ 1", "1 2", "3 4"], &[]);
    assert_eq!(pieces(other.set("general.architecture", "llama"), " 1234"), [" ", "12", "3", "4"]);
    assert_eq!(pieces(sentence_piece().set("general.architecture", "gemma3"), "a"), ["a"]);

    let mut listed = byte_level("gpt-2", &[], &[("<one>", Control), ("<two>", Control), ("<three>", Control)]);
    assert_eq!(
        Tokenizer::new(listed.set("tokenizer.ggml.eos_token_ids", vec![258, 256])).unwrap().end_tokens(),
        [256, 258]
    );
}

#[test]
fn markers_are_disguised_and_content_tags_are_not() {
    let mistyped =
        Tokenizer::new(&byte_level("gpt-2", &[], &[("<|channel|>", Normal), ("<|a|>Ġ<|b|>", Normal)])).unwrap();
    assert_eq!(mistyped.encode("<|channel|>", true), [256]);
    assert_eq!(mistyped.decode(&[256, 257], false), "<|channel|><|a|> <|b|>");

    let tokenizer = chat();
    for token in 258..tokenizer.len() as Token {
        let text = tokenizer.decode(&[token], true);
        let escaped = tokenizer.escape(&text);
        assert_eq!(tokenizer.encode(&text, true), [token]);
        assert_eq!(escaped != text, MARKERS.contains(&token), "{text}");
        assert_eq!(tokenizer.encode(&escaped, true) != [token], MARKERS.contains(&token), "{text}");
    }
    assert!(tokenizer.piece(Token::MAX).is_empty());
}

#[test]
fn a_word_longer_than_the_window_merges_as_a_short_one_would() {
    let tokenizer = Tokenizer::new(&byte_level("gpt-2", &["a a", "aa aa", "Ġ Ġ"], &[])).unwrap();
    let word = format!("b{}", "a".repeat(1 << 20));
    assert!(tokenizer.encode(&word, false) == [vec![98], vec![257; 1 << 18]].concat());
    assert!(tokenizer.encode(&" ".repeat(1 << 20), false) == vec![258; 1 << 19]);

    let tokenizer = Tokenizer::new(&sentence_piece()).unwrap();
    assert!(tokenizer.encode(&["abc😸"; 20_000].join(" "), false) == tokenizer.encode("abc😸", false).repeat(20_000));
}

#[test]
fn counting_stops_just_past_the_limit() {
    let tokenizer = chat();
    assert_eq!(tokenizer.encode_up_to("b§b", true, 3), Ok(vec![98, 265, 98]));
    assert_eq!(tokenizer.encode_up_to("b§b", true, 2), Err(AtLeast(3)));
    assert_eq!(tokenizer.encode_up_to(&"b ".repeat(1 << 20), true, 100), Err(AtLeast(101)));
    let AtLeast(bound) = tokenizer.encode_up_to(&"a".repeat(1 << 20), true, 100).unwrap_err();
    assert!((101..=1 << 19).contains(&bound));
}

#[test]
fn what_cannot_be_tokenized_rightly_is_refused_by_name() {
    let refusal = |metadata: &Metadata| Tokenizer::new(metadata).err().unwrap().to_string();
    let valid = || byte_level("gpt-2", &[], &[]);
    assert!(refusal(&byte_level("spiral", &[], &[])).contains("\"spiral\" (tokenizer.ggml.pre)"));
    assert!(refusal(valid().remove("tokenizer.ggml.pre")).contains("no tokenizer.ggml.pre"));
    assert!(refusal(valid().set("tokenizer.ggml.model", "rwkv")).contains("\"rwkv\""));
    assert!(refusal(valid().set("tokenizer.ggml.eos_token_id", 256)).contains("eos_token_id is 256"));
    assert!(refusal(valid().set("tokenizer.ggml.token_type", vec![1])).contains("1 entries for 256 tokens"));
    assert!(refusal(valid().set("tokenizer.ggml.merges", vec!["ab"])).contains("not a pair"));
    assert!(refusal(sentence_piece().set("tokenizer.ggml.scores", vec![0])).contains("scores has 1 entries"));
}

fn text_of(parts: &'static [&'static str]) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(parts), 0..12).prop_map(|parts| parts.concat())
}

const MARKUP: &[&str] = &[
    "<",
    "|",
    "<|",
    "im_end|>",
    "<|im_start|>",
    "</",
    "assistant>",
    "<｜User｜>",
    "[INST]",
    "§",
    "~",
    "1",
    " ",
    "\n",
    "a",
    "é",
];
const PROSE: &[&str] = &[
    " ", "  ", "\n", "\r\n", "\r", "\t", "\u{a0}", "a", "Bc", "É", "'s", "'LL", "1", "234", "½", ".", "/", "$", "中",
    "の", "😸", "\u{301}", "ж", "\0",
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2, ..Default::default() })]

    #[test]
    fn splitters_agree_with_a_backtracking_engine(texts in prop::collection::vec(text_of(PROSE), 500)) {
        for pre in PreTokenizer::all() {
            let oracles: Vec<_> = pre.stages.iter().map(|stage| match *stage {
                Stage::Isolate(pattern) => (pattern, SplitDelimiterBehavior::Isolated),
                Stage::StartAt(pattern) => (pattern, SplitDelimiterBehavior::MergedWithNext),
            }).map(|(pattern, how)| Split::new(SplitPattern::Regex(pattern.into()), how, false).unwrap()).collect();
            let mut expected = Vec::new();
            for text in &texts {
                let mut text = PreTokenizedString::from(text.as_str());
                oracles.iter().for_each(|oracle| oracle.pre_tokenize(&mut text).unwrap());
                let splits = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
                expected.extend(splits.into_iter().map(|(word, ..)| word.to_owned()).filter(|word| !word.is_empty()));
            }
            assert_eq!(words(pre, &texts), expected, "{}", pre.names[0]);
        }
    }

    #[test]
    fn escaped_text_stays_text_however_it_is_joined(pairs in prop::collection::vec((text_of(MARKUP), text_of(MARKUP)), 1000)) {
        let tokenizer = chat();
        for (first, second) in &pairs {
            let escaped = [tokenizer.escape(first), tokenizer.escape(second)];
            prop_assert_eq!(&tokenizer.unescape(&escaped[0]), first);
            let prompt = format!("<|im_start|>{}{}<|im_end|>", escaped[0].trim(), escaped[1].trim());
            let plain = tokenizer.encode(&[first.trim(), second.trim()].concat(), false);
            prop_assert!(plain.iter().all(|token| !MARKERS.contains(token)));
            prop_assert_eq!(tokenizer.encode(&prompt, true), [&[258], &plain[..], &[259]].concat());
            let quoted = |text: &str| serde_json::to_string(text).unwrap();
            prop_assert_eq!(tokenizer.encode(&quoted(&escaped[0]), true), tokenizer.encode(&quoted(first), false));
        }
    }

    #[test]
    fn decoding_gives_the_text_back(texts in prop::collection::vec(prop_oneof![text_of(PROSE), text_of(MARKUP)], 500)) {
        for tokenizer in [chat(), Tokenizer::new(&sentence_piece()).unwrap()] {
            for text in &texts {
                prop_assert_eq!(&tokenizer.decode(&tokenizer.encode(text, true), true), text);
            }
        }
    }
}
