"""What all mixtures of experts have in common. A token passes through only the experts that it is routed to."""

from collections.abc import Mapping

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import piece_forward
from ascend_recipes.fast.blocks import experts
from ascend_recipes.fast.cards import npu
from ascend_recipes.fast.cards.operators import Operator
from ascend_recipes.memory.formulas import Layer, MemoryFormula, Setup
from ascend_recipes.models.families.family import Family


class ExpertMemory(MemoryFormula):
    def attention_widths(self) -> tuple[int, int, int]:
        """Return the widths of all queries, of all keys, and of what attention's own norms take."""
        _, query, key, _ = self.shape.widths
        return query, key, query + key

    def shared_width(self) -> int:
        """Return the inner width of the experts that every token passes through."""
        config = self.shape.config
        return getattr(config, "n_shared_experts", 0) * config.moe_intermediate_size

    def layer(self, setup: Setup) -> Layer:
        config, work, width = self.shape.config, self.largest_pass(setup), self.device.dtype.itemsize
        hidden, (query, key, head_norms) = config.hidden_size, self.attention_widths()
        norms = 2 * hidden + head_norms  # stock ones, which keep their input in fp32
        each, inner, shared = config.num_experts_per_tok, config.moe_intermediate_size, self.shared_width()
        inputs = {name: inputs for name, (inputs, _) in self.shape.adapted.items()}
        routed = inputs.pop("experts", 0) + inputs.pop("base_layer", 0)  # PEFT's two wrappers around them
        of_trained = each * routed + sum(set(inputs.values()))  # projections of one width mostly share their input
        if not self.shape.frozen:  # every product and every norm keeps its input
            of_trained = each * (hidden + inner) + 2 * hidden + query + shared + norms
        masks = self.mask_bytes(is_fused=not setup.plain) * sum(inputs.values())
        features = 2 * query + 4 * each * inner + 3 * shared + of_trained
        kept = 4 * norms + width * features + masks + 12 * self.shape.expert_count
        spare = 3 * width * each * hidden
        # Stock experts keep their gathered weights, or PEFT's sum of those and the adapter, for the backward pass.
        is_spread = setup.deepspeed and self.zero_configs.stage(setup.deepspeed) == 3
        weights = width * self.shape.in_a_layer if setup.plain and (is_spread or routed) else 0
        gradients = 0 if self.shape.frozen else width * self.shape.in_a_layer  # before they are added up or sent
        kept_scores, spare_scores = self.score_bytes(setup)
        return Layer(
            input=work.computed * hidden * width,
            kept=work.computed * kept + work.keys * 2 * key * width + kept_scores + weights,
            spare=work.computed * spare + spare_scores + gradients,
        )


class WithExperts(Family):
    npu_operators: tuple[str, ...] = ()  # those of the usual ones that suit the family

    def adjust_config(self, config: PreTrainedConfig) -> str:
        if not getattr(config, "output_router_logits", False):
            return ""
        config.output_router_logits = False
        return "The router's balancing loss is off, since it depends on how a step is cut into pieces."

    def operators(self, model: PreTrainedModel, device: Device) -> Mapping[str, Operator]:
        usual = {name: npu.OPERATORS[name] for name in self.npu_operators} if device.type == "npu" else {}
        return {**usual, **(super().operators(model, device) or {}), **experts.OPERATORS.get(device.type, {})}

    def prepare_blocks(self, model: PreTrainedModel, plain: bool, device: Device | None) -> None:
        super().prepare_blocks(model, plain, device)
        if is_deepspeed_zero3_enabled():  # also under --plain, or ranks that use different experts would hang
            piece_forward.gather_whole(model)
        if not plain and not experts.have_a_kernel(model):
            experts.use(model, experts.one_by_one)
