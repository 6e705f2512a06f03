"""Makes SmolLM2 answer in JSON that follows a schema. It needs `pip install llguidance`."""

import json

import llguidance.hf
import llguidance.numpy
from llguidance import LLMatcher

import jaxattn as ja
from jaxattn.engine import Engine, Sampling
from jaxattn.models import Checkpoint

FIELDS = {
    "name": {"type": "string", "pattern": "^[A-Z][a-z]{2,11}$"},
    "colour": {"enum": ["black", "white", "ginger"]},
    "age": {"type": "integer", "minimum": 0, "maximum": 25},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}
SCHEMA["additionalProperties"] = False

checkpoint = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
model, tokenizer = checkpoint.load_model(), checkpoint.load_tokenizer()
vocabulary = llguidance.hf.from_tokenizer(tokenizer, model.config.vocab_size)
grammar = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_pattern": " ?"})


def constraint(prompt):
    """A logit processor for one sample. It is called once for each new token, in order."""
    matcher = LLMatcher(vocabulary, grammar)
    allowed = llguidance.numpy.allocate_token_bitmask(1, model.config.vocab_size)

    def process(ids, logits):
        if len(ids) > len(prompt):
            matcher.consume_token(ids[-1])
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        llguidance.numpy.fill_next_token_bitmask(matcher, allowed)
        llguidance.numpy.apply_token_bitmask_inplace(logits, allowed)
        return logits

    return process


def detokenize(ids):
    return tokenizer.decode(ids, skip_special_tokens=True)


spec = ja.CacheSpec(model.config.layer_specs, max_seq_len=128, max_seqs=4, dtype=model.dtype)
engine = Engine(model, spec, end_tokens=[tokenizer.eos_token_id], detokenize=detokenize)
chat = [{"role": "user", "content": "Invent a cat, and describe it."}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

# A matcher follows one sample, so each has a request of its own. They still share the prompt.
options = [
    Sampling(temperature=0.8, seed=n, logit_processors=[constraint(prompt)]) for n in range(3)
]
for request in engine.generate([prompt] * 3, options):
    [sample] = request.samples
    print(sample.text)
    assert sample.finish == "stop"
    cat = json.loads(sample.text)
    assert [*cat] == [*FIELDS] and cat["colour"] in FIELDS["colour"]["enum"] and cat["age"] <= 25
