"""The activations of a layer with experts, for the plan. A token passes through only those that it is routed to."""

from ascend_recipes.fast.families import WITH_EXPERTS
from ascend_recipes.memory.formulas import Layer, MemoryFormula, Setup


class ExpertMemory(MemoryFormula):
    families = WITH_EXPERTS

    def layer(self, setup: Setup) -> Layer:
        config, work, width = self.shape.config, self.largest_pass(setup), self.device.dtype.itemsize
        hidden, query, key, _ = self.shape.widths
        norms = 2 * hidden + query + key  # stock ones, which keep their input in fp32
        if config.model_type == "deepseek_v2":
            query = key = config.num_attention_heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
            norms = 2 * hidden + config.kv_lora_rank
        each, inner = config.num_experts_per_tok, config.moe_intermediate_size
        shared = getattr(config, "n_shared_experts", 0) * inner
        inputs = {name: inputs for name, (inputs, _) in self.shape.adapted.items()}
        routed = inputs.pop("experts", 0) + inputs.pop("base_layer", 0)  # PEFT's two wrappers around them
        lora = each * routed + sum(set(inputs.values()))  # projections of one width mostly share their input
        kept = 4 * norms + width * (2 * query + 4 * each * inner + 3 * shared + lora) + 12 * config.num_experts
        spare = 3 * width * each * hidden
        # Stock experts keep their gathered weights, or PEFT's sum of those and the adapter, for the backward pass.
        is_spread = setup.deepspeed and self.zero_configs.stage(setup.deepspeed) == 3
        weights = width * self.shape.in_a_layer if setup.plain and (is_spread or routed) else 0
        kept_scores, spare_scores = self.score_bytes(setup)
        return Layer(
            input=work.computed * hidden * width,
            kept=work.computed * kept + work.keys * 2 * key * width + kept_scores + weights,
            spare=work.computed * spare + spare_scores,
        )
