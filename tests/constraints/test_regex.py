import itertools
import random
import re

import pytest

from rage.constraints.automaton import DEAD_STATE
from rage.constraints.regex import compile_regex

ATOMS = ["a", "B", "é", ".", r"\w", r"\W", "[^a]", r"\d", r"[a\n]", "", "(?i:É)", "(?s:.)"]
TEMPLATES = ["%s%s", "(%s|%s)", "(%s)*%s", "%s(%s){1,2}?", "(%s)?(%s)+"]
# Concatenations of these exercise the parser: most are invalid, and many are valid in unexpected ways.
SYNTAX_FRAGMENTS = [
    "a", "a", "B", "é", " ", "\n", "#", "{", "}", "]", ",", "1", ".", "|", "|", "(", "(?:", "(?P<name>", ")", ")", ")",
    "(?i:", "(?-i:", "(?x:", "(?-x:", "(?a:", "(?u:", "(?s-i:", "(?#a\\))", "*", "+", "?", "{2}", "{,1}", "{1,}", "{,}",
    "{0}", "{}", "[]a]", "[^]a]", "[ #]", r"[\]-a]", r"\w", r"\ ", r"\#", r"\{", r"\n", r"\x61", r"\141", r"\012",
    r"\u00e9", r"\U00000042", r"\N{DIGIT ONE}", "\\\n",
]  # fmt: skip
GLOBAL_FLAGS = ["", "", "(?i)", "(?x)", "(?s)", "(?a)", "(?x) (?im)"]


def list_texts(characters, max_length):
    return ["".join(text) for length in range(max_length + 1) for text in itertools.product(characters, repeat=length)]


def assert_equivalent_to_fullmatch(pattern, texts):
    alphabet, transitions, accepting = compile_regex(pattern)
    classes = {character: alphabet.get_classes(ord(character)) for character in set("".join(texts))}
    for text in texts:
        state = 0
        for character in text:
            if state != DEAD_STATE:
                state = transitions[state, classes[character]]
        is_accepted = state != DEAD_STATE and accepting[state]
        assert is_accepted == bool(re.fullmatch(pattern, text)), (pattern, text)


@pytest.mark.parametrize("seed", range(4))
def test_compile_regex_matches_fullmatch_on_nested_patterns(seed):
    rng = random.Random(seed)

    def generate_pattern(depth):
        if depth == 0:
            return rng.choice(ATOMS)
        return rng.choice(TEMPLATES) % (generate_pattern(depth - 1), generate_pattern(depth - 1))

    texts = list_texts("aBé\n٣", 3)
    for _ in range(30):
        assert_equivalent_to_fullmatch(generate_pattern(2), texts)


def test_compile_regex_matches_fullmatch_on_random_syntax():
    rng = random.Random(0)
    texts = list_texts("aAbBé \n#{}]1", 2) + list_texts("aB ", 4)
    valid_count = 0
    for _ in range(1500):
        fragments = rng.choices(SYNTAX_FRAGMENTS, k=rng.randint(1, 5))
        unclosed_count = sum(fragment.count("(") - fragment.count(")") for fragment in fragments)
        pattern = rng.choice(GLOBAL_FLAGS) + "".join(fragments) + ")" * unclosed_count
        try:
            re.compile(pattern)
        except re.error:
            with pytest.raises(ValueError, match="is not valid"):
                compile_regex(pattern)
            continue
        if not re.search(r"[*+?}]\+", pattern):  # This may be a possessive quantifier.
            assert_equivalent_to_fullmatch(pattern, texts)
            valid_count += 1
    assert valid_count > 500


@pytest.mark.parametrize("pattern", ["^a$", r"\Aa\Z", "^a|^b$", "(^a|b)(a|b$)", "(?:)^a$$", "(?m)^a$", "(?=b){0}a"])
def test_compile_regex_accepts_redundant_assertion(pattern):
    assert_equivalent_to_fullmatch(pattern, list_texts("ab\n", 3))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a^", "away from"),
        ("(^a)*", "away from"),
        ("(a$)?", "away from"),
        (r"a\b", "away from"),
        ("(?<!a)b", "lookbehind"),
        ("(?!)", "lookahead"),
        ("(?P<name>a)(?P=name)", "backreference"),
        ("(a)?(?(1)b|c)", "conditional group"),
        ("(?>a)", "atomic group"),
        ("a{1,2}+", "possessive quantifier"),
        ("a{99999999999}", "not valid"),
    ],
)
def test_compile_regex_rejects_unsupported_construct(pattern, message):
    with pytest.raises(ValueError, match=message):
        compile_regex(pattern)
