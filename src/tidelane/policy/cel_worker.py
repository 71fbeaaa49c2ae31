"""The process in which rules run, so that a runaway one takes down nothing but this."""

import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec.structs import replace

from tidelane.model.errors import Problem, suggestion
from tidelane.policy.expressions import Erred, code_of, compiled, environment, evaluate, position
from tidelane.policy.rules import REPORT, Expression, Finding, Rule, RuleCheck
from tidelane.policy.sandbox import CPU_LIMIT_S, MEMORY_LIMIT_BYTES, CelAnswer, CelQuestion

COMPILE_LIMIT_S = 30.0
_FIELD = re.compile(r"(?<![\w.])workload\s*\.\??\s*(\w+)\b(?!\s*\()")
_MISSING = re.compile(r'Key not found in map : (".*")')


class CelWorker:
    def __init__(self, progress: int) -> None:
        self._progress = progress
        self._rules: list[Rule] = []
        self._programs: list[dict[Expression, Any]] = []

    def answer(self, question: CelQuestion) -> CelAnswer:
        if question.rules is not None:
            signal.setitimer(signal.ITIMER_PROF, COMPILE_LIMIT_S)
            self._rules, self._programs = question.rules, [{} for _ in question.rules]
            for index, rule in enumerate(self._rules):
                for expression in _conditions(rule):
                    with suppress(Erred):
                        self._program(index, expression)
        # Nothing handles this timer's signal, so it ends the process even inside a C++ loop.
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
        inputs = {s: environment(s).Activation(data) for s, data in question.subjects.items()}
        answer = CelAnswer()
        for index, rule in enumerate(self._rules):
            os.pwrite(self._progress, index.to_bytes(4), 0)
            if question.task == "vet":
                answer.problems += _faults(rule, question.fields, inputs[rule.subject])
            elif question.task == "defaults" and rule.defaults:
                if self._applies(index, inputs[rule.subject], answer.findings):
                    answer.applying.append(index)
            elif question.task == "checks" and rule.checks:
                self._check(index, inputs[rule.subject], answer.findings)
        signal.setitimer(signal.ITIMER_PROF, 0)
        return answer

    def _applies(self, index: int, inputs: Any, findings: list[Finding]) -> bool:
        """As in Kubernetes, one condition that is false outweighs others that err."""
        errors = []
        for condition in self._rules[index].when:
            try:
                if not evaluate(self._program(index, condition), inputs, bool):
                    return False
            except Erred as error:
                errors.append(error)
        findings += _after(self._rules[index], errors[0]) if errors else ()
        return not errors

    def _check(self, index: int, inputs: Any, findings: list[Finding]) -> None:
        rule = self._rules[index]
        for check in rule.checks if self._applies(index, inputs, findings) else ():
            try:
                if not evaluate(self._program(index, check.condition), inputs, bool):
                    findings.append(
                        Finding(rule.policy, rule.action, _message(rule, check, inputs))
                    )
            except Erred as error:
                findings += _after(rule, error)

    def _program(self, index: int, expression: Expression) -> Any:
        programs = self._programs[index]
        if expression not in programs:
            programs[expression] = compiled(self._rules[index], expression)
        return programs[expression]


def _conditions(rule: Rule) -> list[Expression]:
    return [*rule.when, *(check.condition for check in rule.checks)]


def _after(rule: Rule, error: Erred) -> list[Finding]:
    missing = _MISSING.fullmatch(str(error)) if rule.subject == "workload" else None
    if rule.on_error == REPORT:
        message = str(error)
        if missing:
            message = f'there is no {missing[1]}. Test for it with has(), or for a label with "in"'
        elif "double" in message:
            message += ". Write numbers like double(workload.gpus) * 2.0"
    elif missing:
        message = f"the rule needs {missing[1]}, which is not given. Add it, or ask an admin."
    else:
        message = f"the rule cannot be evaluated: {error}. Ask an admin to mend it."
    return [Finding(rule.policy, rule.on_error, message)] if rule.on_error else []


def _message(rule: Rule, check: RuleCheck, inputs: Any) -> str:
    with suppress(Erred):
        if check.message_expression:
            text: str = evaluate(compiled(rule, check.message_expression), inputs, str).strip()
            if text and "\n" not in text:
                return text
    return check.message.strip() or f"failed expression: {check.condition.text.strip()}"


def _faults(rule: Rule, fields: list[str], sample: Any) -> Iterator[Problem]:
    for place, (_, definition) in enumerate(rule.variables):
        try:
            compiled(replace(rule, variables=rule.variables[:place]), definition)
        except Erred as error:
            yield Problem(f"{error}.", definition.field)
            return
    typed = [(condition, "BOOL") for condition in _conditions(rule)]
    typed += [(c.message_expression, "STRING") for c in rule.checks if c.message_expression]
    for expression, wanted in typed:
        try:
            program = compiled(rule, expression)
            if (kind := program.return_type().name()) not in (wanted, "DYN"):
                raise Erred(f"it gives a value of type {kind.lower()}, not {wanted.lower()}")
            if rule.subject == "workload":
                _try_out(expression.text, program, fields, sample)
        except Erred as error:
            yield Problem(str(error) if str(error)[-1] in ".?" else f"{error}.", expression.field)


def _try_out(text: str, program: Any, fields: list[str], sample: Any) -> None:
    """The compiler does not know a workload's fields or their types; a sample shows both."""
    for use in _FIELD.finditer(code_of(text)):
        if use[1] not in fields:
            cause = f'a workload has no field "{use[1]}". {suggestion(use[1], fields)}'
            raise Erred(f"{position(text, use.start(1))}: {cause}")
    try:
        evaluate(program, sample, bool)
    except Erred as error:
        if re.search("No matching overloads|gives a value|regular expression|is not a", str(error)):
            raise Erred(f"it cannot work on any workload: {error}") from None


def serve(connection: Connection, progress: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    memory = MEMORY_LIMIT_BYTES if ceiling < 0 else min(ceiling, MEMORY_LIMIT_BYTES)
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker, decoder = CelWorker(progress), msgspec.msgpack.Decoder(CelQuestion)
    with suppress(EOFError, OSError):
        while True:
            question = decoder.decode(connection.recv_bytes())
            connection.send_bytes(msgspec.msgpack.encode(worker.answer(question)))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
