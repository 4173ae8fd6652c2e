"""The sentences of an evaluation, in English and in Chinese."""

import json
import re
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ascend_recipes.base import score_names
from ascend_recipes.data.samples.samples import Samples

JUDGE = "judge"  # beside the scores, in a verdict
_ROWS_READ = 200  # to tell the language
_LETTERS_IN_A_CHARACTER = 3  # a Chinese character says about as much

_ENGLISH_TITLES = score_names.TITLES | {JUDGE: "The judge's choice"}
_CHINESE_TITLES = {
    "loss": "损失",
    "perplexity": "困惑度",
    "exact_match": "完全一致",
    "chrf": "chrF",
    "final_number": "最终数值",
    "tool_name": "工具名称",
    "tool_arguments": "工具参数",
    "stopped": "自行结束",
    "accuracy": "准确率",
    "macro_f1": "宏平均 F1",
    "valid_json": "JSON 合法率",
    "field_accuracy": "字段准确率",
    "all_fields": "整条全对",
    "preference_accuracy": "偏好准确率",
    "reward": "奖励",
    JUDGE: "裁判模型的评判",
}
_SENTENCES = {
    # What each score means.
    "of loss": ("Surprise at each token of the expected answer. Lower is better", "标准答案上的交叉熵，越低越好"),
    "of perplexity": (
        "The loss, as a number of equally likely choices. Lower is better",
        "把损失换算成“相当于在几个选项里猜”，越低越好",
    ),
    "of exact_match": ("The same as the expected answer", "与标准答案一字不差"),
    "of chrf": ("Characters in common with the expected answer, from 0 to 100", "与标准答案的字面重合度，0 到 100"),
    "of final_number": ("Gives the right final number", "最后给出的数值正确"),
    "of tool_name": (
        "Calls the right tools, and none where none is expected",
        "该调用时调用了正确的工具，不该调用时没有调用",
    ),
    "of tool_arguments": ("Calls them with the right arguments", "调用时参数也正确"),
    "of stopped": ("Ends within {tokens} tokens", "在 {tokens} 个 token 之内结束"),
    "of accuracy": ("The share of rows that get the right label", "分类正确的样本所占的比例"),
    "of macro_f1": (
        "The mean F1 of the classes, so a rare one counts as much",
        "各类别 F1 的平均值，小类别与大类别同等重要",
    ),
    "of valid_json": ("A program can read the answer as it is", "回答可以直接被程序解析"),
    "of field_accuracy": ("The share of the fields that have the right value", "取值正确的字段所占的比例"),
    "of all_fields": ("The whole answer is right, in any order of keys", "所有字段都正确，不计字段顺序"),
    "of preference_accuracy": (
        "How often the preferred answer is the likelier one, token for token",
        "按每个 token 的平均概率，模型把好回答排在差回答之前的比例",
    ),
    "of reward": ("The mean of what the reward functions give an answer", "奖励函数给每个回答的平均得分"),
    # The verdict.
    "better": ("better", "更好"),
    "worse": ("worse", "更差"),
    "no change": ("no change", "没有变化"),
    "too few rows to tell": ("too few rows to tell", "样本太少，无法判断"),
    "title": ("Evaluation of {name}", "{name} 的评估报告"),
    "about": (
        "{name}, tuned from {base}. Evaluated on {rows} of {data}, in {precision}.",
        "{name}，由 {base} 微调而来。评估数据为 {data} 中的 {rows}，计算精度 {precision}。",
    ),
    "one row": ("1 row", "1 条"),
    "many rows": ("{rows:,} rows", "{rows:,} 条"),
    "base: better": ("The tuned model is better", "微调后的模型更好"),
    "base: worse": ("The tuned model is worse", "微调后的模型变差了"),
    "base: mixed": ("The tuned model is better in some ways, and worse in others", "微调后有的方面变好，有的方面变差"),
    "base: no change": ("Tuning changed nothing", "微调没有带来变化"),
    "base: too few rows to tell": ("Too few rows to tell whether tuning helped", "样本太少，无法判断微调是否有效"),
    "prompted: better": (
        "The tuned model is better than prompting, and than guessing",
        "微调后的模型优于只写提示词，也优于一律猜最常见的答案",
    ),
    "prompted: worse": ("The tuned model is worse than prompting", "微调后的模型不如只写提示词"),
    "prompted: mixed": (
        "The tuned model is better than prompting in some ways, and worse in others",
        "微调后的模型与只写提示词互有高低",
    ),
    "prompted: no change": ("The tuned model does the same as prompting", "微调后的模型与只写提示词没有差别"),
    "prompted: too few rows to tell": (
        "Too few rows to tell whether tuning beats prompting",
        "样本太少，无法判断微调是否优于只写提示词",
    ),
    "not above guessing": (
        "The tuned model is not clearly better than always giving the commonest answer",
        "微调后的模型并不明显优于一律给出最常见的答案",
    ),
    "run: better": ("This run is better than {name}", "本次训练的结果优于 {name}"),
    "run: worse": ("This run is worse than {name}", "本次训练的结果不如 {name}"),
    "run: mixed": ("This run is better than {name} in some ways, and worse in others", "本次训练与 {name} 互有高低"),
    "run: no change": ("This run does the same as {name}", "本次训练与 {name} 没有差别"),
    "run: too few rows to tell": (
        "Too few rows to tell this run from {name}",
        "样本太少，分不出本次训练与 {name} 的高低",
    ),
    "no verdict": ("No verdict: there are no new rows to judge by", "不作结论：没有可供判断的新样本"),
    "not compared": ("The tuned model's scores", "微调后模型的得分"),
    "only in loss": (" in loss, but not clearly in its answers", "（仅就损失而言，回答本身看不出明显差别）"),
    "before is base": ("Before is the base model, {name}.", "“之前”指基座模型 {name}。"),
    "before is prompted": (
        "Before is {name}, without this training, but told the task. Training rows shown to it: {examples}.",
        "“之前”指未经本次训练的 {name}，提示词里向它说明了任务，并附上了 {examples} 条训练样本。",
    ),
    "before is start": (
        "Before is {name}, the adapter that this run started from.",
        "“之前”指本次训练的起点，即适配器 {name}。",
    ),
    "before is other": ("Before is the other run, {name}.", "“之前”指用来对比的另一次训练 {name}。"),
    "how it is judged": (
        "A score is better or worse only if the whole interval of its difference is on one side of zero, and at least "
        "six rows changed.",
        "只有差值的整个区间都在零的同一侧，并且至少有六条样本发生了变化，才判为更好或更差。",
    ),
    "other words": (
        "The scores compare with one expected answer, so a good answer in other words scores low: read some below.",
        "各项得分只对照一个标准答案，意思对但措辞不同的回答得分会偏低，建议抽看下面的具体回答。",
    ),
    "held to labels": (
        "Each model could answer only with one of the labels, as in predict.",
        "与 predict 一样，每个模型都只能从已有的标签中作答。",
    ),
    "held to schema": (
        "Each model could answer only with JSON of the trained shape, as in predict.",
        "与 predict 一样，每个模型都只能按训练数据的 JSON 结构作答。",
    ),
    # What the start model is told.
    "task of labels": (
        "Classify the user's message. Answer with exactly one of these labels, and nothing else:\n{labels}",
        "请给用户的消息分类。只回答下列标签中的一个，不要输出其他内容：\n{labels}",
    ),
    "task of json": (
        "Answer the user's message with JSON, and nothing else.",
        "请只用 JSON 回答用户的消息，不要输出其他内容。",
    ),
    "task of keys": (" Use no keys but these: {keys}", "只能使用这些字段：{keys}"),
    # The judge.
    "wins": (
        "Judged by {model}, the tuned model's answer wins {wins:,} times, ties {ties:,} and loses {losses:,}.",
        "由 {model} 评判，微调后的回答胜 {wins:,} 次、平 {ties:,} 次、负 {losses:,} 次。",
    ),
    "win rate": (
        "With a tie as half a win, that is {share:.0%} (likely {low:.0%} to {high:.0%}). Equal models would get 50%.",
        "平局按半次胜利计，胜率为 {share:.0%}（大约在 {low:.0%} 到 {high:.0%} 之间）。两个模型不相上下时应为 50%。",
    ),
    "orders agree": (
        "Each pair was shown in both orders. The verdicts agreed for {share:.0%}, and the others count as ties.",
        "每对回答都按两种先后顺序各评一次，其中 {share:.0%} 两次结论一致，其余按平局计。",
    ),
    "lengths for the judge": (
        "The answers have {before:,.0f} characters on average before, and {after:,.0f} after. Judges favour long ones.",
        "回答的平均长度，之前为 {before:,.0f} 个字符，之后为 {after:,.0f} 个。裁判模型往往偏爱较长的回答。",
    ),
    "judged: win": ("The judge prefers it", "裁判认为更好"),
    "judged: tie": ("The judge prefers neither", "裁判认为不分高下"),
    "judged: loss": ("The judge prefers the other", "裁判认为更差"),
    "judged: unreadable": ("No verdict", "裁判未给出结论"),
    # Reasoning.
    "sampled": (
        "Answers with reasoning were sampled (temperature {temperature:g}, top_p {top_p:g}, top_k {top_k}), with room "
        "for {tokens:,} tokens.",
        "带思考过程的回答采用随机采样（temperature {temperature:g}，top_p {top_p:g}，top_k {top_k}），"
        "最长 {tokens:,} 个 token。",
    ),
    "reasoning length": (
        "{model}: the reasoning has {mean_tokens:,.0f} tokens on average, and {most_tokens:,} at most. Answers with "
        "reasoning: {answers:,} of {total:,}.",
        "{model}：{total:,} 个回答中 {answers:,} 个有思考过程，"
        "平均 {mean_tokens:,.0f} 个 token，最长 {most_tokens:,} 个。",
    ),
    "no reasoning": ("{model}: no answer has reasoning.", "{model}：回答都没有思考过程。"),
    # Cautions.
    "no right number": (
        "The tuned model does not reach the right final number on any row, whatever the other scores say.",
        "不论其他指标如何，微调后的模型没有一条给出正确的最终数值。",
    ),
    "before was still reasoning": (
        "Answers in which before was still reasoning after {tokens:,} tokens: {rows:,}. Its own scores count them as "
        "wrong, but the differences and the verdict count them as ties. A higher --max_new_tokens lets it finish.",
        "“之前”的模型有 {rows:,} 个回答写满 {tokens:,} 个 token 时仍在思考。它自己的得分按答错计，"
        "但差值和结论按平局计。调大 --max_new_tokens 可以让它思考完。",
    ),
    "unreadable verdicts": (
        "Pairs that are not counted, since the judge's verdict could not be read: {rows:,}.",
        "有 {rows:,} 对回答的评判结果无法解析，没有计入。",
    ),
    "own teacher": (
        "If {name} also wrote these rows, it favours answers in its own style. Another judge is then fairer.",
        "如果这些样本也是 {name} 生成的，它会偏向与自己风格相近的回答，换一个裁判模型更公平。",
    ),
    "undertrained": (
        "The held-out loss was still falling fast when training ended. More epochs will probably do better.",
        "训练结束时验证损失仍在快速下降，多训练几轮很可能效果更好。",
    ),
    "not held here": (
        "Some expected answers here lie outside the run's labels or JSON, so the models answered freely. predict holds "
        "its answers unless you give --free_answers.",
        "这批样本中有些标准答案不在训练时的标签或 JSON 范围内，因此评估时没有限制模型的回答。"
        "predict 默认仍会限制，除非加上 --free_answers。",
    ),
    "picture": ("The row's picture", "这一行的图片"),
    "no examples of pictures": (
        "Before was told the task, but shown no training row, since those hold pictures. With some, it might do "
        "better.",
        "“之前”的模型得到了任务说明，但没有看到训练样本（样本里含有图片）。如果给它几条，它的得分可能更高。",
    ),
    "no examples": (
        "Before was shown no training row, since this folder keeps none or they are too long. With some, it might do "
        "better.",
        "“之前”的模型没有看到训练样本（该目录里没有保存，或样本太长）。如果给它几条，它的得分可能更高。",
    ),
    "labels left out": (
        "Labels that did not fit into the prompt of before, although it could still choose them: {labels:,}.",
        "有 {labels:,} 个标签放不进“之前”的提示词，但模型仍然可以选择它们。",
    ),
    "swept on these": (
        "The learning rate was chosen by a sweep on these same rows. On new rows, the model may do a little worse.",
        "学习率是凭这批样本上的得分挑选出来的，换成新样本后得分可能略低。",
    ),
    "trained on these": (
        "The scores are of questions that were or may have been trained on, so they show what was memorised, and not "
        "how new questions will be answered. For a verdict, give new rows as --data.",
        "评估用的问题参与过（或可能参与过）训练，得分只说明模型记住了多少，不代表它回答新问题的水平。"
        "要得到结论，请用 --data 提供新的样本。",
    ),
    "left out": (
        "Rows that were left out, since their questions were or may have been trained on: {rows:,}.",
        "另有 {rows:,} 条样本的问题参与过（或可能参与过）训练，没有计入评估。",
    ),
    "rewordings": (
        "These rows come from make pairs, which asks each fact in several wordings. So the scores measure recall of "
        "facts that were trained, and say nothing of facts that no row covers.",
        "这些样本由 make pairs 生成，同一个知识点有多种问法。因此得分衡量的是模型能否记起训练过的知识点，"
        "不能说明它对没训练过的内容表现如何。",
    ),
    "chosen on these": (
        "These weights are those of {checkpoint}, which was chosen for its score on these same rows. On new rows, they "
        "may do a little worse.",
        "这份权重来自 {checkpoint}，它正是凭这批样本上的得分被选出来的，换成新样本后得分可能略低。",
    ),
    "reward changed in training": (
        "The reward's code changed after step {step:,} of training, so the curves can't be compared across that step. "
        "Here, all answers are scored by the reward as it is now.",
        "训练到第 {step:,} 步之后，奖励函数的代码有过改动，曲线在这一步前后不可比。"
        "本报告的所有回答都按现在的奖励函数计分。",
    ),
    "reward changed since": (
        "The code of the reward {names} has changed since training. All answers are scored by it as it is now, so "
        "these figures can't be compared with the run's own.",
        "奖励函数 {names} 的代码在训练结束后有过改动。所有回答都按现在的版本计分，因此不能与训练时的数字相比。",
    ),
    "no better than guessing": (
        'The tuned model is no more accurate than always answering "{label}".',
        "微调后的准确率并不比一律回答“{label}”更高。",
    ),
    "labels untested": (
        "No row here has these labels, so nothing is known about them: {labels}.",
        "评估数据里没有这些类别的样本，因此无法判断它们的效果：{labels}。",
    ),
    "start is lost": (
        "This run started from the adapter in {folder}, which is gone or may have changed, so before is the base "
        "model. If you still have that adapter, give it as --against.",
        "本次训练的起点是 {folder} 中的适配器，但它已不存在或可能被改动过，因此改与基座模型对比。"
        "如果原来的适配器还在，请用 --against 指定。",
    ),
    "rows unknown": (
        "{name} kept no list of the rows that it was trained on. If these are among them, it looks better than it is. "
        "If it is a merged model, give its run, or merge that again.",
        "{name} 没有记录训练用过哪些样本。如果其中包含这些样本，它的得分会偏高。"
        "如果它是合并后的模型，请改用原来的训练目录，或重新合并一次。",
    ),
    "asked otherwise": (
        "{name} has another tokenizer, system prompt, tools or thinking switch, and was asked with its own. "
        "The losses can't be compared.",
        "{name} 的分词器、系统提示词、工具或思考开关与本次不同，提问时用的是它自己的设置，因此两者的损失无法比较。",
    ),
    "no answer": (
        "The server gave no answer to {rows:,} of the questions, and each counts as wrong: {asked}. "
        "For the first, {why}",
        "部署的服务有 {rows:,} 个问题没有给出回答，均按答错计分：{asked}。第一个问题的原因是：{why}",
    ),
    "cut": (
        "{model}: {share:.0%} of the answers were cut at {tokens:,} tokens, and are scored as they stand. A higher "
        "--max_new_tokens may change that.",
        "{model}：{share:.0%} 的回答在 {tokens:,} 个 token 处被截断，按截断后的内容计分。"
        "调大 --max_new_tokens 可能改变结果。",
    ),
    "longer than a label": (
        "{model}: {share:.0%} of the answers had not ended after {tokens:,} tokens. Those count as wrong.",
        "{model}：{share:.0%} 的回答写满 {tokens:,} 个 token 仍未结束。只有恰好给出标签才算正确。",
    ),
    # Tables.
    "score": ("Score", "指标"),
    "expected": ("Expected", "标准答案"),
    "before": ("Before", "之前"),
    "after": ("After", "之后"),
    "endpoint": ("Endpoint", "部署的服务"),
    "guessing": ("Guessing", "多数类基线"),
    "difference": ("Difference", "差值"),
    "interval": ("95% interval", "95% 置信区间"),
    "range": ("{low} to {high}", "{low} 至 {high}"),
    "rows": ("Rows", "样本数"),
    "verdict": ("Verdict", "结论"),
    "about guessing": (
        "Guessing is always answering “{label}”, the commonest label. Under a score stands its own 95% interval.",
        "“多数类基线”指一律回答“{label}”。得分下方的小字是它自身的 95% 置信区间。",
    ),
    "server": ("The server", "部署的服务"),
    "same answers": (
        "{same:,} of its {answers:,} answers are the same as the tuned model's.",
        "它的 {answers:,} 个回答中，有 {same:,} 个与微调后的模型相同。",
    ),
    "by confidence": ("How far to trust an answer", "多高的置信度才可信"),
    "about confidence": (
        "Choose the accuracy that you need, and give the rows below that confidence to a person.",
        "先定下业务需要的准确率，再把置信度低于对应门槛的样本交给人工处理。",
    ),
    "at least": ("Confidence of at least", "置信度不低于"),
    "any": ("Any", "不限"),
    "share": ("Share of all", "占全部的比例"),
    "right among them": ("Right among them", "其中的准确率"),
    "by class": ("By class, weakest first", "各类别的表现（从弱到强）"),
    "about classes": (
        "Precision: of the rows that got this label, the share that should. Recall: of those that should, the share "
        "that got it. F1 balances the two. With only a few rows, they are rough.",
        "精确率：被分到这一类的样本中，分对的比例。召回率：本属于这一类的样本中，被找出来的比例。F1 兼顾两者。"
        "样本只有几条时，这些数字仅供参考。",
    ),
    "label": ("Label", "类别"),
    "precision": ("Precision", "精确率"),
    "recall": ("Recall", "召回率"),
    "f1 before": ("F1 before", "之前的 F1"),
    "mix-ups": ("What is taken for what", "哪些类别容易混淆"),
    "predicted": ("Answered", "模型的回答"),
    "no label": ("No label", "不是任何类别"),
    "about the matrix": (
        "Each row is an expected label, and each column an answer. The diagonal is right.",
        "混淆矩阵：每一行是标准答案，每一列是模型的回答，对角线上是分对的样本。",
    ),
    "by field": ("By field, weakest first", "各字段的准确率（从低到高）"),
    "field": ("Field", "字段"),
    "curve": ("During training", "训练过程"),
    "curve of loss": ("Training and held-out loss at each step", "各步的训练损失与验证损失"),
    "curve of rewards": ("Rewards and other metrics at each step", "各步的奖励及其他指标"),
    # Preferences.
    "preferences": ("Preferences", "偏好"),
    "preference interval": (
        "The tuned model's preference accuracy is likely between {low:.0%} and {high:.0%}, on {prompts:,} prompts.",
        "按 {prompts:,} 个不同的问题估计，微调后模型的偏好准确率大约在 {low:.0%} 到 {high:.0%} 之间。",
    ),
    "always the longer": (
        "Always preferring the longer answer gives {share:.1%}.",
        "作为对照，一律选较长的回答，准确率是 {share:.1%}。",
    ),
    "reward accuracy": (
        "From before to after, the preferred answer gained more probability than the other in {share:.1%} of the "
        "comparisons (likely {low:.0%} to {high:.0%}). Chance would give 50%.",
        "与之前相比，在 {share:.1%} 的比较中，好回答的概率提升得比差回答多（大约在 {low:.0%} 到 {high:.0%} 之间）。"
        "纯靠运气是 50%。",
    ),
    "one rating only": (
        "These answers all have the same rating, so there is no preference accuracy.",
        "这些回答的评价全都相同，无法计算偏好准确率。",
    ),
    "length moved": (
        "The model's own answers have {before:,.0f} characters on average before, and {after:,.0f} after. The "
        "preferred ones have {expected:,.0f}.",
        "模型自己生成的回答，之前平均 {before:,.0f} 个字符，之后平均 {after:,.0f} 个；"
        "数据中的好回答平均 {expected:,.0f} 个。",
    ),
    "length": (
        "The model's own answers have {after:,.0f} characters on average. The preferred ones have {expected:,.0f}.",
        "模型自己生成的回答平均 {after:,.0f} 个字符；数据中的好回答平均 {expected:,.0f} 个。",
    ),
    "rejected": ("Rejected", "差回答"),
    "prefers the chosen": ("Prefers the expected answer", "更倾向标准答案"),
    "prefers the rejected": ("Does not prefer the expected answer", "没有倾向标准答案"),
    # Row by row.
    "row by row": ("Row by row, worst first", "逐条查看（问题最大的在前）"),
    "first of": (
        "The first {shown:,} of {total:,}. rows.csv has them all.",
        "共 {total:,} 条，这里列出前 {shown:,} 条，全部见 rows.csv。",
    ),
    "only wrong": ("Show only the wrong ones ({wrong:,})", "只看答错的（{wrong:,} 条）"),
    "line": ("{file}, line {line}", "{file} 第 {line} 行"),
    "row of a sheet": ("{file}, sheet {sheet}, row {line}", "{file} 工作表“{sheet}”第 {line} 行"),
    "earlier": ("Earlier messages", "上文"),
    "system": ("System", "系统提示词"),
    "user": ("User", "用户"),
    "assistant": ("Assistant", "助手"),
    "tool": ("Tool", "工具返回"),
    "reasoning": ("Reasoning", "思考过程"),
    "confidence": ("Confidence", "置信度"),
    "right": ("Right", "正确"),
    "wrong": ("Wrong", "错误"),
    "did not stop": ("Did not stop", "未结束"),
}


@dataclass(frozen=True)
class Words:
    language: str  # en or zh

    def __call__(self, key: str, /, **values: Any) -> str:
        """Return the sentence of that key, filled with the values."""
        english, chinese = _SENTENCES[key]
        return (chinese if self.language == "zh" else english).format(**values)

    def title(self, score: str) -> str:
        return (_CHINESE_TITLES if self.language == "zh" else _ENGLISH_TITLES)[score]

    def explain(self, by_verdict: dict[str, list[str]]) -> str:
        """Name the scores that have each verdict."""
        if self.language == "zh":
            return "".join(f"{self(kind)}：{'、'.join(map(self.title, names))}。" for kind, names in by_verdict.items())
        titles = {name: title[0].lower() + title[1:] for name, title in _ENGLISH_TITLES.items()}
        listed = {kind: ", ".join(titles[name] for name in names) for kind, names in by_verdict.items()}
        return " ".join(f"{kind.capitalize()}: {names}." for kind, names in listed.items())


ENGLISH, CHINESE = Words("en"), Words("zh")


def for_language(language: str, samples: Samples) -> Words:
    """Return the words of --language. For `auto`, they are Chinese if the questions and answers mostly are."""
    if language != "auto":
        return Words(language)
    texts = []
    for record in map(json.loads, islice(samples.records(), _ROWS_READ)):
        messages = record.get("messages", []) + record.get("chosen", [])
        said = [message["content"] for message in messages if message["role"] in ("user", "assistant")]
        texts += said or [record["text"][:1000]]
    chinese, latin, kana = (len(re.findall(letters, "".join(texts))) for letters in ("[一-鿿]", "[A-Za-z]", "[ぁ-ヿ]"))
    is_japanese = 5 * kana > chinese
    return CHINESE if _LETTERS_IN_A_CHARACTER * chinese > latin and not is_japanese else ENGLISH
