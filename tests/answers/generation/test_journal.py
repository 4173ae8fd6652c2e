"""The file that keeps answers as they arrive."""

import random

from ascend_recipes.answers.generation.answers import Answer, Request
from ascend_recipes.answers.generation.journal import Journal


def requests(questions):
    return [Request(number, [], [{"role": "user", "content": text}]) for number, text in enumerate(questions)]


def question_of(request):
    return request.messages[0]["content"]


def test_an_answer_is_found_for_its_own_question_however_the_rows_and_the_file_have_changed(tmp_path):
    rng = random.Random(0)
    for case in range(30):
        path, whole = tmp_path / f"{case}.answers", set()
        for is_the_last in (False, False, True):
            questions = [str(rng.randrange(25)) for _ in range(rng.randint(1, 20))]
            kept = Journal(path, len(questions), 8)
            missing = list(kept.missing(requests(questions)))
            assert [question_of(one) for one in missing] == [text for text in questions if text not in whole]
            for request in rng.sample(missing, len(missing) if is_the_last else len(missing) // 2):
                kept.keep(request.number, Answer(question_of(request) + "!"))
                whole.add(question_of(request))
            if not is_the_last:  # killed in the middle of a line
                path.write_bytes(path.read_bytes() + b'\n{"request": "12", "answer": {"te'[: rng.randint(1, 33)])
        assert [answer.text for answer in kept] == [text + "!" for text in questions]


def test_a_failure_is_asked_again_and_a_cut_answer_only_under_another_limit(tmp_path):
    path, asked = tmp_path / "answers", requests(["whole", "cut", "refused"])
    first, answers = Journal(path, 3, 8), [Answer("a"), Answer("b", stopped=False), Answer.none("too long")]
    for request, answer in zip(first.missing(asked), answers, strict=True):
        first.keep(request.number, answer)
    assert (list(first), first.failed) == (answers, 1)
    assert list(map(question_of, Journal(path, 3, 8).missing(asked))) == ["refused"]
    assert list(map(question_of, Journal(path, 3, 16).missing(asked))) == ["cut", "refused"]
