"""Refreshes each stream table as a graph, and replays its output deltas onto copies."""

from random import Random

from support.outputs import Consumer, call, refresh_graph

from .runner import Failure, Subject


class Replayed(Subject):
    def create(self) -> None:
        super().create()
        if not self.outcome.created:
            return
        for member in call(self.session, "graph_contract", [self.name])[0].contract["members"]:
            call(self.session, "set_orchestration_mode", str(member["stream_table"]), "EXTERNAL")
        self.dice = Random(self.query.text(inline=True))
        self.consumers = [Consumer(self.session, self.name, name).resnapshot() for name in ("prompt", "lazy")]

    def is_twins_turn(self) -> bool:
        """What it is built on is EXTERNAL by now, and would be behind."""
        return False

    def run_refresh(self, force_full: bool) -> tuple[str, str | None]:
        prompt, lazy = self.consumers
        try:
            if self.dice.random() < 0.3:
                copy = prompt.copy.copy()
                with self.session.transaction(force_rollback=True):
                    refresh_graph(self.session, self.name)
                    prompt.catch_up()
                prompt.copy = copy
            result = refresh_graph(self.session, self.name).node_results[-1]
            modes = prompt.catch_up()
            # Only a fallback after an error, or the rebuild that follows one, may fail to know its difference.
            assert modes == ["EXACT"] or "failed" in (result["reason"] or ""), modes
            if self.dice.random() < 0.4:
                lazy.catch_up()
        except AssertionError as error:
            raise Failure("wrong rows in a replayed copy", str(error)) from error
        return result["action"], result["reason"]
