"""Reads each query's table fresh before it is refreshed, and refreshes it only now and then."""

from .runner import Failure, Subject

# In one statement, and with conditions that reach the changes. ROW() gives both the same type.
DIFFERENCE = """
    WITH shown AS (SELECT ROW(q.*)::text FROM {table} q WHERE {condition}),
    asked AS (SELECT ROW(q.*)::text FROM ({query}) q WHERE {condition})
    (TABLE shown EXCEPT ALL TABLE asked) UNION ALL (TABLE asked EXCEPT ALL TABLE shown)"""


class Fresh(Subject):
    def create_table(self) -> bool:
        call = "SELECT trickle.create_stream_table(%s, %s, 'manual', reads => 'FRESH')"
        self.session.execute(call, (self.name, self.query.text()))
        return True

    def refresh(self, force_full: bool) -> None:
        expected = self.answer(f"EXECUTE {self.name}")
        if expected is not None:
            self.compare(expected, "in a fresh read")
            self.compare_in_one_statement()
            counts = "SELECT merged_reads, evaluated_reads FROM trickle.stream_tables WHERE stream_table = %s::regclass"
            ((merged, evaluated),) = self.session.rows(counts, (self.name,))
            self.outcome.actions["merged reads"], self.outcome.actions["evaluated reads"] = merged, evaluated
        if self.is_live and (self.outcome.steps + len(self.query.text())) % 2 == 0:
            super().refresh(force_full)

    def compare_in_one_statement(self) -> None:
        columns = self.session.execute(f"TABLE {self.name} LIMIT 0").description or []
        integers = [column.name for column in columns if column.name.startswith("i")]
        condition = f"{integers[self.outcome.steps % len(integers)]} = {self.outcome.steps % 4}" if integers else "true"
        statement = DIFFERENCE.format(table=self.name, query=self.query.text(inline=True), condition=condition)
        if difference := self.answer(statement):
            raise Failure("wrong rows in a fresh read with a condition", f"{condition}: {' '.join(difference)[:300]}")
