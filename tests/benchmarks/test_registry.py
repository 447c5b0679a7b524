"""A verdict on an architecture says what was changed to reach it."""

import figures
import registry


def table(*rows):
    results = {"vllm": "1", "transformers": "2", "registered": 9, "rows": rows}
    return figures.architectures({figures.REGISTRY: results})


def row(name, outcome, detail="", **caveats):
    return {"architecture": name, "outcome": outcome, "detail": detail, **caveats}


def test_fields_are_filled_in_and_named_in_the_parts_of_a_config_too():
    config = {"model_type": "other", "text_config": {"model_type": "glm4_moe"}}
    assert registry.fill(config) == ["head_dim"]
    assert config["text_config"]["head_dim"] == 128 and "head_dim" not in config


def test_a_verdict_with_a_caveat_is_marked_and_counted_apart():
    alone = row("C", "served", language_model_only="A", filled="head_dim")
    text = table(row("A", "served"), row("B", "served", filled="head_dim"), alone)
    assert "| served |  | A | 1 |" in text
    assert "| served | Fields filled in | B‡ | 1 |" in text
    assert "| served | Language model only | C†‡ | 1 |" in text


def test_a_known_cause_is_shortened_and_any_other_is_given_whole():
    own = [row(name, "refused", f"they choose their own backend ({name})") for name in "AB"]
    text = table(*own, row("C", "unbuilt", "something\n new"))
    assert "| refused | The layers choose their own backend | A, B | 2 |" in text
    assert "| unbuilt | something new | C | 1 |" in text
