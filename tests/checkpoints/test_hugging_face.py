"""Folders that transformers and PEFT have written."""

import json

import pytest
import torch

import labelnoise_torch as ln

from ..language import VOCABULARY, adapted_model, language_trainer, texts
from ..training import same_state
from .models import trace_of

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}


def objective_of(model):
    batch = torch.utils.data.default_collate(texts())
    return ln.Objective(model.eval(), batch, loss_fn=lambda m, b: m(**b).loss)


def gpt2(seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 9} | options
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKENS, **sizes))


def mixtral(seed=0):
    """Its experts are one tensor in memory, and several in a file."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1}
    parts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    config = transformers.MixtralConfig(**TOKENS, **sizes, **parts)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


@pytest.mark.parametrize("shard_size", [100, "1GB"])
@pytest.mark.parametrize("build", [gpt2, mixtral])
def test_a_folder(build, shard_size, tmp_path):
    build(1).save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_size == 100)
    objective, state = objective_of(model := build()), torch.get_rng_state()
    objective.load(tmp_path)
    assert torch.equal(state, torch.get_rng_state()) and same_state(model, build(1))
    assert trace_of(objective) == trace_of(objective_of(build(1)))


def test_shards_of_a_model_that_is_not_of_transformers(tmp_path):
    from huggingface_hub import save_torch_model

    from . import models

    save_torch_model(models.network(1), tmp_path, max_shard_size=100)
    models.objective_of(model := models.network()).load(tmp_path)
    assert same_state(model, models.network(1))
    min(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(ValueError, match=r"cannot be read.*00001"):
        models.objective_of(model).load(tmp_path)


@pytest.mark.parametrize(
    ("other", "words"),
    [({"n_head": 1}, "n_head=1, and the model has 2"), ({"n_layer": 2}, "n_layer=2")],
)
def test_a_folder_of_another_model(other, words, tmp_path):
    gpt2(1, **other).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=words):
        objective_of(gpt2()).load(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"num_labels": 3}, r"score.weight in the shape \(3, 4\)"),
        ({"pad_token_id": 2}, "pad_token"),
    ],
)
def test_a_folder_of_another_classifier(other, words, tmp_path):
    def classifier(**options):
        return transformers.GPT2ForSequenceClassification(
            gpt2(**{"pad_token_id": 0} | options).config
        )

    classifier(**other).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=words):
        objective_of(classifier()).load(tmp_path)


def test_a_run_with_a_named_adapter_and_files_beside_a_final_model(tmp_path):
    def build():
        return peft.get_peft_model(gpt2(), ADAPTERS["DoRA"](), adapter_name="named")

    trained(live := build()).save_pretrained(folder := tmp_path / "run/checkpoint-2")
    (folder / "trainer_state.json").write_text('{"global_step": 2}')
    (objective := objective_of(model := build())).load(folder)
    (row,) = ln.measure_checkpoints(objective, tmp_path / "run", measures="loss")
    assert same_state(model, live) and (row["step"], row["error"]) == (2, None)

    gpt2(1).save_pretrained(tmp_path / "other", max_shard_size=100)
    torch.save(gpt2(2).state_dict(), tmp_path / "other/epoch_1.pt")
    rows = ln.measure_checkpoints(objective_of(gpt2()), tmp_path / "other", measures="loss")
    assert [row["loss"] for row in rows] == [objective_of(gpt2(seed)).loss() for seed in (2, 1)]


def test_the_adapter_of_a_trainer(tmp_path):
    (runner := language_trainer(tmp_path, save_strategy="steps", save_steps=4)).train()
    objective, folder = objective_of(adapted_model()), tmp_path / "checkpoint-4"
    assert trace_of(objective) != trace_of(objective_of(runner.model))
    objective.load(folder)
    assert trace_of(objective) == trace_of(objective_of(runner.model))

    with pytest.raises(ValueError, match=r"adapter, and the model has none.*PeftModel"):
        objective_of(gpt2()).load(folder)
    settings = json.loads((path := folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(settings | {"lora_alpha": 64}))
    with pytest.raises(ValueError, match="lora_alpha=64, and the model has 8"):
        objective.load(folder)


ADAPTERS = {
    "DoRA": lambda: peft.LoraConfig(r=2, fan_in_fan_out=True, use_dora=True),
    "with a norm": lambda: peft.LoraConfig(r=2, fan_in_fan_out=True, modules_to_save=["ln_f"]),
    "on embeddings": lambda: peft.LoraConfig(r=2, target_modules=["wpe"]),
    "IA3": lambda: peft.IA3Config(fan_in_fan_out=True),
    "a prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def trained(model):
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter(name, embeddings, tmp_path):
    model, live = (peft.get_peft_model(gpt2(), ADAPTERS[name]()) for _ in range(2))
    trained(live).save_pretrained(tmp_path, save_embedding_layers=embeddings)
    objective_of(model).load(tmp_path)
    assert same_state(model, live)


def test_an_adapter_that_transformers_has_added(tmp_path):
    model, live = gpt2(), gpt2()
    for each in (model, live):
        each.add_adapter(ADAPTERS["DoRA"]())
    trained(live).save_pretrained(tmp_path)
    objective_of(model).load(tmp_path)
    assert same_state(model, live)


@pytest.mark.parametrize("state_of", [peft.get_peft_model_state_dict, lambda m: m.state_dict()])
def test_the_state_dict_of_an_adapter(state_of):
    model, live = adapted_model(), trained(adapted_model())
    objective_of(model).load({"model": state_of(live)})
    assert same_state(model, live)


def test_an_adapter_of_another_base_warns(tmp_path):
    model, live = adapted_model(), adapted_model()
    for each, name in ((model, "org/small"), (live, "org/small-chat")):
        each.peft_config["default"].base_model_name_or_path = name
    live.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.warns(UserWarning, match="trained on small-chat"):
        objective_of(model).load(tmp_path)
