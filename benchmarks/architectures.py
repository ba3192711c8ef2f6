"""Verdicts on tiny models of many architectures: python benchmarks/architectures.py [SEED] [CLASS...]"""

import sys
import tempfile
from collections import Counter

import transformers

import tiny_models
import torch_parity

CLASSES = """
    AlbertModel BartForConditionalGeneration BertForSequenceClassification BloomForCausalLM CLIPTextModel
    CodeGenForCausalLM CohereForCausalLM ConvNextModel DebertaV2Model DeepseekV3ForCausalLM Dinov2Model ElectraModel
    FalconForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM GemmaForCausalLM GlmForCausalLM GPTBigCodeForCausalLM
    GPTJForCausalLM GPTNeoForCausalLM GptOssForCausalLM GraniteForCausalLM MambaForCausalLM MarianMTModel
    ModernBertModel MPNetModel MptForCausalLM MT5ForConditionalGeneration Olmo2ForCausalLM OlmoeForCausalLM
    PhiForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM ResNetModel RobertaForMaskedLM RoFormerModel
    SiglipVisionModel StableLmForCausalLM Starcoder2ForCausalLM SwinModel Wav2Vec2Model XGLMForCausalLM
""".split()  # noqa: SIM905
FAULTS = "activation", "bias-dropped", "weight-transposed", "norm-dropped", "norm-eps", "score-scale", "rope-base"


def checked(model, computing, inputs, dtype="float32", states=False):
    with tempfile.TemporaryDirectory() as folder:
        outputs = tiny_models.outputs_of(computing, inputs, dtype, states)
        return torch_parity.check(tiny_models.save(folder, model, inputs | outputs), precision=dtype)


def main(seed, classes):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    correct, faulty = Counter(), Counter()
    for name in classes:
        model = tiny_models.tiny(name, seed)
        for number, dtype in enumerate(["float32", "float16", "bfloat16"] * 2):
            second = number >= 3  # with transformers' other attention, padding and hidden states
            computing = tiny_models.tiny(name, seed, "eager") if second else model
            result = checked(model, computing, tiny_models.inputs_for(model, seed, padded=second), dtype, second)
            correct[result.status] += 1
            if not result:
                print(name, dtype, second, result, flush=True)
        for cause in FAULTS:
            if not (planted := tiny_models.with_fault(model, cause, seed)):
                continue
            inputs = tiny_models.inputs_for(model, seed)
            right, wrong = (next(iter(tiny_models.outputs_of(one, inputs).values())) for one in (model, planted[0]))
            if right.equal(wrong):  # the output does not depend on that module
                continue
            result = checked(model, planted[0], inputs)
            claims = [one.causes for one in result.explanations]
            outcome = "named" if (cause,) in claims[:3] else "wrong cause" if claims else "unexplained"
            faulty[outcome if result.status == "fail" else result.status] += 1
            if outcome != "named":
                print(name, cause, planted[1], result.status, result.message[:200], flush=True)
    print(f"{len(classes)} architectures. Correct outputs: {dict(correct)}. Planted faults: {dict(faulty)}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0, sys.argv[2:] or CLASSES)
