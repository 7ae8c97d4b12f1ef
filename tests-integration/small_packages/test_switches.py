"""One line turns on low-precision training in Trainer, Lightning, Fabric and Accelerate."""

import contextlib
import json
import os
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import tiny_models
import torch
import transformers
from ranks import run_scenarios
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant.hf import load_pretrained, save_pretrained
from fewbits.kernels._shared.protocol import is_dtensor
from fewbits.scaling_meta import FP4Recipe, convert, plain_state_dict, report, revert
from fewbits.scaling_meta.hf import FewbitsCallback

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
peft = pytest.importorskip("peft")

from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.strategies import ModelParallelStrategy  # noqa: E402

from fewbits.scaling_meta.lightning import FewbitsPrecision  # noqa: E402

BOTH = {"experts": "nvfp4", "self_attn": "delayed"}  # each kind of state
FIXTURE = Path(__file__).parents[1] / "fixtures" / "switch-scales-v1.json"
SHARDS_AT_LOAD_TIME = hasattr(getattr(transformers, "DistributedConfig", None), "dp_size")
ROWS = torch.randint(99, (8, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
assert_bitwise = partial(torch.testing.assert_close, rtol=0, atol=0)


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


def mixtral():
    return tiny_models.build("mixtral").train()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2)


def values(model):
    state = model.state_dict()
    return {name: t.full_tensor() if is_dtensor(t) else t.clone() for name, t in state.items()}


def scales_in(state):
    return [name for name in state if ".scaling_" in name]


def hf_trainer(folder, model, *callbacks, model_init=None, **options):
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 2, "use_cpu": True, "report_to": []}
    arguments = transformers.TrainingArguments(folder, **settings | options)
    data = {"train_dataset": DATA, "eval_dataset": DATA}
    return transformers.Trainer(
        model, arguments, callbacks=list(callbacks), model_init=model_init, **data
    )


def under_trainer(folder, recipe, resume, build=mixtral, late=False, **options):
    """Each of these takes four steps, or the last two of them from the first run's checkpoint."""
    model, model_init = (None, lambda: build()) if late else (build(), None)
    trainer = hf_trainer(folder, model, FewbitsCallback(recipe), model_init=model_init, **options)
    trainer.train(str(folder / "checkpoint-2") if resume else None)
    assert trainer.args.world_size == world_size()
    return trainer.model


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mixtral()

    def training_step(self, batch, _):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return adamw(self)


class ShardedLit(Lit):
    def configure_model(self):
        for module in *self.net.model.layers, self.net:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def lightning_trainer(folder, plugin, **options):
    settings = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings |= {"accelerator": "cpu", "devices": world_size()}
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, enable_version_counter=False)
    limits = {"max_epochs": 2, "limit_train_batches": 2}
    return lightning.Trainer(plugins=plugin, callbacks=saving, **limits, **settings, **options)


def under_lightning(folder, recipe, resume, build=Lit, **options):
    trainer = lightning_trainer(folder, FewbitsPrecision(recipe), **options)
    loader = torch.utils.data.DataLoader(DATA, 2, sampler=my_rows())
    trainer.fit(model := build(), loader, ckpt_path=folder / "step=2.ckpt" if resume else None)
    return model.net


def my_rows():
    ranks = world_size(), int(os.environ.get("RANK", 0))
    return torch.utils.data.DistributedSampler(DATA, *ranks, shuffle=False)


def take_steps(model, optimizer, steps, backward):
    for step in steps:
        rows = ROWS[list(my_rows())][step : step + 2]
        backward(model(rows, labels=rows).loss)
        optimizer.step()
        optimizer.zero_grad()


def under_fabric(folder, recipe, resume):
    plugin = FewbitsPrecision(recipe)
    fabric = lightning.Fabric(accelerator="cpu", devices=world_size(), plugins=plugin)
    fabric.launch()
    model, optimizer = fabric.setup(inner := mixtral(), adamw(inner))
    state = {"model": model, "optimizer": optimizer}
    if resume:
        fabric.load(folder / "fabric.ckpt", state)
    else:
        take_steps(model, optimizer, (0, 1), fabric.backward)
        fabric.save(folder / "fabric.ckpt", state)
    take_steps(model, optimizer, (2, 3), fabric.backward)
    return inner


def under_accelerate(folder, recipe, resume, **options):
    accelerator = accelerate.Accelerator(cpu=True, **options)
    inner = convert(mixtral(), recipe, skip="lm_head")
    model, optimizer = accelerator.prepare(inner, adamw(inner))
    if resume:
        accelerator.load_state(folder)
    else:
        take_steps(model, optimizer, (0, 1), accelerator.backward)
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
    take_steps(model, optimizer, (2, 3), accelerator.backward)
    return inner


def under_lightning_fsdp2(folder, recipe, resume):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return under_lightning(folder, recipe, resume, ShardedLit, strategy=strategy)


@contextlib.contextmanager
def fsdp_on_cpus():
    """Accelerate follows an FSDP plugin only on accelerators. This sets the state that it would."""
    kind = accelerate.state.AcceleratorState
    set_up = kind.__init__

    def with_plugin(state, *arguments, fsdp_plugin=None, **options):
        set_up(state, *arguments, **options)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            for each in state, accelerate.PartialState():
                each.distributed_type = accelerate.DistributedType.FSDP

    with mock.patch.object(kind, "__init__", with_plugin):
        yield
    kind._reset_state(reset_partial_state=True)


@fsdp_on_cpus()
def under_trainer_fsdp2(folder, recipe, resume, late=False):
    return under_trainer(folder, recipe, resume, late=late, fsdp=True)


def under_trainer_fsdp2_with_model_init(folder, recipe, resume):
    return under_trainer_fsdp2(folder, recipe, resume, late=True)


@fsdp_on_cpus()
def under_accelerate_fsdp2(folder, recipe, resume):
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    return under_accelerate(folder, recipe, resume, fsdp_plugin=plugin)


FRAMEWORKS = [under_trainer, under_lightning, under_fabric, under_accelerate]
SHARDED = [
    under_lightning_fsdp2,
    under_trainer_fsdp2,
    under_accelerate_fsdp2,
    under_trainer_fsdp2_with_model_init,
]


def straight_and_resumed(framework, folder, recipe, **options):
    states = []
    for resume in False, True:
        with mock.patch.dict(os.environ):  # Lightning deletes WORLD_SIZE when it ends
            states.append(values(model := framework(folder, recipe, resume, **options)))
        assert any(map(is_dtensor, model.parameters())) == (framework in SHARDED)
    return states


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_run_resumes_bitwise(framework, tmp_path):
    straight, resumed = straight_and_resumed(framework, tmp_path, BOTH)
    assert_bitwise(resumed, straight)
    assert straight.keys() == convert(mixtral(), BOTH).state_dict().keys()


def sharded_at_load_time(folder):
    """Trainer cannot resume such a model, and it is saved by a route of its own."""
    mixtral().save_pretrained(folder / "first")
    torch.distributed.barrier()
    sharding = {"distributed_config": transformers.DistributedConfig(fsdp_size=2)}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "first", **sharding)
    (trainer := hf_trainer(folder, model, FewbitsCallback(BOTH), save_strategy="no")).train()
    trainer.save_model(folder / "final")
    return [set(load_file(folder / name / "model.safetensors")) for name in ("first", "final")]


def on_two_ranks(framework, rank, folder):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in ranks.items()}):
        if framework is sharded_at_load_time:
            return framework(folder / framework.__name__)
        return straight_and_resumed(framework, folder / framework.__name__, BOTH)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = FRAMEWORKS + SHARDED + [sharded_at_load_time] * SHARDS_AT_LOAD_TIME
    return run_scenarios(scenarios, 2, tmp_path_factory.mktemp("ranks"), on_two_ranks)


@pytest.mark.parametrize("framework", FRAMEWORKS + SHARDED)
def test_two_ranks_agree_and_resume_bitwise(results, framework):
    first, second = results(framework)
    assert_bitwise(second, first)
    assert scales_in(first[0])
    assert_bitwise(*first)


@pytest.mark.skipif(not SHARDS_AT_LOAD_TIME, reason="this transformers does not shard with FSDP2")
def test_a_model_that_transformers_has_sharded_is_saved_plain(results):
    first, final = results(sharded_at_load_time)[0]
    assert final == first


def with_lora():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["o_proj"])
    return peft.get_peft_model(tiny_models.build("untied"), config)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": BOTH, "late": True},
        {"recipe": "nvfp4", "build": with_lora},
        {"recipe": BOTH, "gradient_accumulation_steps": 2, "bf16": True},
    ],
    ids=["model_init", "lora", "accumulation in bf16"],
)
def test_trainer_resumes_bitwise_with_its_other_options(options, tmp_path):
    straight, resumed = straight_and_resumed(under_trainer, tmp_path, **options)
    assert scales_in(straight)
    assert_bitwise(resumed, straight)


def test_the_callback_trains_as_convert_does_and_the_final_model_is_plain(tmp_path):
    by_hand = convert(mixtral(), BOTH)
    hf_trainer(tmp_path / "by hand", by_hand).train()
    trainer = hf_trainer(tmp_path, model := mixtral(), FewbitsCallback(BOTH))
    trainer.train()
    assert_bitwise(model.state_dict(), by_hand.state_dict())
    assert scales_in(load_file(tmp_path / "checkpoint-4" / "model.safetensors"))

    trainer.save_model(tmp_path / "final")
    mixtral().save_pretrained(tmp_path / "plain")
    final, plain = (load_file(tmp_path / name / "model.safetensors") for name in ("final", "plain"))
    assert final.keys() == plain.keys()
    for name in "final", "checkpoint-4":
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_bitwise(loaded.state_dict(), plain_state_dict(model))


@pytest.mark.parametrize(("recipe", "scheme"), [("delayed", "fp8"), ("nvfp4", "nvfp4")])
def test_a_trained_model_keeps_its_loss_in_a_folder_for_serving(recipe, scheme, tmp_path):
    def loss_of(model):
        with torch.no_grad():
            return model.eval()(ROWS, labels=ROWS).loss.item()

    build = partial(tiny_models.build, "mixtral", intermediate_size=64)
    model = under_trainer(tmp_path, recipe, False, build)
    trained, learned = loss_of(model), loss_of(build()) - loss_of(model)
    quantize_model(revert(model), scheme, share_scales=True, progress=False)
    save_pretrained(model, tmp_path / "served", format="compressed-tensors")
    served = load_pretrained(tmp_path / "served")
    assert any("experts" in name for name in tiny_models.quantized(served))
    assert not scales_in(load_file(tmp_path / "served" / "model.safetensors"))
    assert abs(loss_of(served) - trained) < 0.05 * learned


def test_the_best_model_is_loaded_with_its_experts(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}
    model = under_trainer(tmp_path, "delayed", False, **options)
    assert_bitwise(model.state_dict(), load_file(tmp_path / "checkpoint-2" / "model.safetensors"))


def test_a_model_saved_after_an_interruption_is_plain(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 3:
                raise KeyboardInterrupt

    trainer = hf_trainer(tmp_path, mixtral(), FewbitsCallback("delayed"), Interrupt())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model()
    assert not scales_in(load_file(tmp_path / "model.safetensors"))


def test_adapters_and_their_merged_model_are_plain(tmp_path):
    model = under_trainer(tmp_path, "delayed", False, with_lora)
    assert any("q_proj" in name for name in report(model).recipes)
    model.save_pretrained(tmp_path)
    model.merge_and_unload().save_pretrained(tmp_path)
    for name in "adapter_model", "model":
        assert not scales_in(load_file(tmp_path / f"{name}.safetensors"))


class Net(nn.Module):
    """No transformers model, and no lm_head."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(6, 6)

    def forward(self, input_ids, labels):
        return {"loss": self.layer(input_ids / 99).square().mean()}


def test_any_module_resumes_bitwise_and_is_saved_plain(tmp_path):
    trainer = hf_trainer(tmp_path, model := Net(), FewbitsCallback("delayed"))
    trainer.train()
    trainer.save_model()
    assert scales_in(load_file(tmp_path / "checkpoint-2" / "model.safetensors"))
    assert_bitwise(load_file(tmp_path / "model.safetensors"), straight := values(model))
    assert straight.keys() == Net().state_dict().keys()
    assert_bitwise(values(under_trainer(tmp_path, "delayed", True, Net)), straight)


def test_a_run_without_the_callback_resumes_with_it(tmp_path):
    hf_trainer(tmp_path, tiny_models.build("untied")).train()
    model = under_trainer(tmp_path, "delayed", True, partial(tiny_models.build, "untied"))
    assert model.model.layers[0].mlp.up_proj.scaling_metas["input"].amax_counter == 2


def test_trainer_restores_a_callback_that_has_a_mapping_and_a_function(tmp_path):
    recipes = {"experts": FP4Recipe(hadamard=False), "self_attn": "delayed"}
    options = {"model_init": mixtral, "restore_callback_states_from_checkpoint": True}
    models = []
    for checkpoint in None, str(tmp_path / "checkpoint-2"):
        callback = FewbitsCallback(recipes, skip=lambda name, _: "q_proj" in name, seed=3)
        (trainer := hf_trainer(tmp_path, None, callback, **options)).train(checkpoint)
        models.append(trainer.model)
    assert_bitwise(*map(values, models))
    assert list(report(models[1]).recipes.values()) == [*["delayed"] * 3, "nvfp4-no-hadamard"]


def test_only_the_default_skip_may_match_nothing(tmp_path):
    bert = hf_trainer(tmp_path, tiny_models.build("bert"), FewbitsCallback("current")).model
    assert "cls.predictions.decoder" in report(bert).skipped
    with pytest.raises(ValueError, match="'head' matches no module"):
        hf_trainer(tmp_path, bert, FewbitsCallback("current", skip="head"))


@pytest.mark.parametrize("weights_only", [False, True])
def test_lightnings_checkpoints_load_without_the_plugin(weights_only, tmp_path):
    trainer = lightning_trainer(tmp_path, FewbitsPrecision("delayed"))
    trainer.fit(model := Lit(), torch.utils.data.DataLoader(DATA, 2))
    trainer.save_checkpoint(tmp_path / "final.ckpt", weights_only=weights_only)
    loaded = Lit.load_from_checkpoint(tmp_path / "final.ckpt", map_location="cpu")
    assert_bitwise(loaded.state_dict(), plain_state_dict(model))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_the_plugin_trains_as_convert_does_under_lightnings_own_precision(precision, tmp_path):
    loader, by_hand = torch.utils.data.DataLoader(DATA, 2), convert(Lit(), skip="lm_head")
    lightning_trainer(tmp_path / "a", None, precision=precision).fit(by_hand, loader)
    plugin = FewbitsPrecision("current", precision=precision)
    lightning_trainer(tmp_path / "b", plugin).fit(model := Lit(), loader)
    assert_bitwise(model.state_dict(), by_hand.state_dict())

    own = lightning.Fabric(accelerator="cpu", precision=precision).setup(convert(Net()))
    plugin = FewbitsPrecision("current", precision=precision)
    ours = lightning.Fabric(accelerator="cpu", plugins=plugin).setup(Net())
    assert_bitwise(ours(ROWS.float(), None), own(ROWS.float(), None))


def test_an_unknown_recipe_or_precision_is_refused_at_once():
    for switch in FewbitsCallback, FewbitsPrecision:
        with pytest.raises(ValueError, match=f"{switch.__name__}: recipe must be one of"):
            switch({"mlp": "fp5"})
    with pytest.raises(ValueError, match=r"precision must be one of .* not '16-mixed'"):
        FewbitsPrecision("current", precision="16-mixed")


def test_the_stored_record_of_scales_loads_and_a_newer_one_is_refused():
    plugin, record = FewbitsPrecision("delayed", window_size=2), json.loads(FIXTURE.read_text())
    model = plugin.convert_module(Net())
    plugin.load_state_dict(record)
    assert model.layer.scaling_metas["input"].amax.tolist() == [3, 0]
    assert plugin.state_dict() == record
    with pytest.raises(ValueError, match="format 2, and this release reads format 1"):
        plugin.load_state_dict(record | {"version": 2})


def test_plain_state_dict_drops_only_scales_under_any_wrapper():
    def build():
        model = nn.Sequential(
            nn.Linear(4, 4), checkpoint_wrapper(shared := nn.Linear(4, 4)), shared
        )
        model.register_buffer("scaling_version", torch.ones(()))
        return model

    model = convert(build(), "delayed")
    keys = list(model.state_dict())
    assert list(plain_state_dict(model)) == list(build().state_dict())
    assert list(model.state_dict()) == keys
