//! Grammars in GBNF allow what llama.cpp's do.

use super::*;

#[test]
fn a_grammar_allows_its_language() {
    let lists = "# Nested lists.\nroot ::= item\nitem ::= word |\n  \"(\" (item (\",\" ws item)*)? \")\"\r\nword ::= [a-z]+\nws ::= | \" \"";
    for (gbnf, allowed, others) in [
        (r#"root ::= ("yes" | "no") [0-9]{2}"#, "yes07|no99", "yes7| no99|no999|"),
        (r#"root ::= ("a" | "ab") "bc" [^\n\]x-z-]* .?"#, "abc|abbc|abcé😸\n", "ab|abc]]|abcyy|abc--"),
        (r#"root ::= "\x41\u00e9\"\\" "b"{,2} "c"{1,}? "d"{0}"#, "Aé\"\\|Aé\"\\bbcc", "Aé\"\\bbb|Aé\"\\d"),
        ("root ::= a-b\n  | \"2\"\na-b ::= (\n \"1\" # one\n)+ ", "11|2", "12"),
        (lists, "a|()|(a, (bc,d),())", "(a|(a,,b)|(a,  b)"),
    ] {
        let format = holding(gbnf.into());
        allowed.split('|').for_each(|text| assert!(allows(&format, text), "{gbnf}: {text}"));
        others.split('|').for_each(|text| assert!(!allows(&format, text), "{gbnf}: {text}"));
    }
}

#[test]
fn a_fault_is_placed() {
    let chain: String = (0..5000).map(|n| format!("r{n} ::= r{}\n", n + 1)).collect();
    for (gbnf, phrase) in [
        ("start ::= \"a\"", "no rule `root`"),
        ("root ::= other", "no rule `other`"),
        ("\nroot = \"a\"", "line 2 of the grammar needs ::="),
        ("root ::= \"a", "the end of its string"),
        ("root ::= (\"a\"", "needs )"),
        ("root ::= \"a\")", "a rule's name"),
        ("root ::= \"a\"{3,2}", "a count"),
        ("root ::= <think>", "<think>"),
        (&format!("root ::= {}", "(".repeat(9999)), "groups inside"),
        (&chain, "rules and groups"),
    ] {
        let cause = compile(&holding(gbnf.into())).unwrap_err();
        assert!(cause.contains(phrase), "{cause}");
    }
}
