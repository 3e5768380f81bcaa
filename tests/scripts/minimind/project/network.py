from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel


class Shape(PretrainedConfig):
    model_type = "small"
