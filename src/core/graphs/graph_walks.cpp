#include "core/graphs/graph_walks.hpp"

namespace trickle::core {

namespace {

/// One step, as a trickle.hops. See its definition.
constexpr std::string_view one_hop = "interval '1 day -24 hours'";

class WalkWriter {
  public:
    WalkWriter(Splicer &out, const Repetition &repetition, std::size_t values)
        : out_(out), repetition_(repetition), keys_(repetition.vertices->key.size()), values_(values),
          least_(std::to_string(std::max(repetition.bounds.least, 1))) {}

    void write_all();
    void write_shortest();

  private:
    /// The pattern for each of so many numbers, which stand in it as `@`.
    static std::string each(std::size_t count, std::string_view pattern, std::string_view separator) {
        std::string all;
        for (std::size_t i = 0; i < count; i++) {
            all += i > 0 ? separator : "";
            for (char letter : pattern)
                all += letter == '@' ? std::to_string(i) : std::string(1, letter);
        }
        return all;
    }
    std::string keys(std::string_view pattern) const { return each(keys_, pattern, ", "); }
    std::string match(std::string_view pattern) const { return each(keys_, pattern, " AND "); }
    std::string values(std::string_view pattern) const { return each(values_, pattern, ""); }
    std::string first_values() const { return values(", array_append(NULL, s.v@) AS v@"); }
    std::string more_values() const { return values(", array_append(w.v@, s.v@)"); }

    Splicer &out_;
    const Repetition &repetition_;
    std::size_t keys_, values_;
    std::string least_;
};

void WalkWriter::write_all() {
    std::string is_new = "NOT w.ids && s.ids";
    if (repetition_.mode == Path::Mode::Acyclic)
        is_new += " AND w.origin <> ALL (s.ids)";
    if (repetition_.mode == Path::Mode::Simple)
        is_new += " AND w.origin <> ALL (w.ids) AND w.origin <> ALL (s.ids[:cardinality(s.ids) - 1])";
    out_ << ",\n\"#walk\" AS (SELECT " << keys("s.f@, s.t@") << ", CAST(1 AS bigint) AS length, s.origin, s.ids"
         << first_values() << " FROM \"#first\" s\nUNION ALL SELECT " << keys("w.f@, s.t@")
         << ", w.length + 1, w.origin, w.ids || s.ids" << more_values() << " FROM \"#walk\" w, \"#step\" s WHERE "
         << match("s.f@ = w.t@") << " AND " << is_new << ")\nSELECT * FROM \"#walk\" WHERE length >= " << least_;
}

/// First the distance to each vertex, for each number of repetitions up to the least that is wanted. Then, if values
/// along a walk are needed, one step by which each is reached, and the walks that those steps make.
void WalkWriter::write_shortest() {
    std::string counted = "least(w.n + 1, " + least_ + ')', hop(one_hop);
    out_ << ",\n\"#near\" AS (SELECT " << keys("s.f@, s.t@") << ", 1 AS n, CAST(" << hop
         << " AS trickle.hops) AS hops FROM \"#first\" s"
         << "\nUNION SELECT " << keys("w.f@, s.t@") << ", " << counted << ", CAST(w.hops + " << hop
         << " AS trickle.hops) FROM \"#near\" w, \"#step\" s WHERE " << match("s.f@ = w.t@");
    if (repetition_.bounds.most >= 0)
        out_ << " AND extract(day FROM w.hops) < " << std::to_string(repetition_.bounds.most);
    if (values_ == 0) {
        out_ << ")\nSELECT " << keys("f@, t@")
             << ", CAST(extract(day FROM hops) AS bigint) AS length FROM \"#near\" WHERE n = " << least_;
        return;
    }
    out_ << "),\n\"#start\" AS (SELECT DISTINCT ON (" << keys("f@, t@") << ") * FROM \"#first\" ORDER BY "
         << keys("f@, t@") << ", ids)"
         << ",\n\"#last\" AS (SELECT DISTINCT ON (" << keys("x.f@, x.t@") << ", x.n) " << keys("x.f@, x.t@, w.t@ AS p@")
         << ", x.n, w.n AS pn" << values(", s.v@") << " FROM \"#near\" w, \"#step\" s, \"#near\" x WHERE "
         << match("s.f@ = w.t@ AND x.f@ = w.f@ AND x.t@ = s.t@") << " AND x.n = " << counted
         << " AND extract(day FROM x.hops) = extract(day FROM w.hops) + 1 ORDER BY " << keys("x.f@, x.t@")
         << ", x.n, s.ids, " << keys("w.t@") << ", w.n)"
         << ",\n\"#walk\" AS (SELECT " << keys("s.f@, s.t@") << ", 1 AS n, CAST(1 AS bigint) AS length"
         << first_values() << " FROM \"#start\" s\nUNION ALL SELECT " << keys("w.f@, s.t@") << ", s.n, w.length + 1"
         << more_values() << " FROM \"#walk\" w, \"#last\" s WHERE " << match("s.f@ = w.f@ AND s.p@ = w.t@")
         << " AND s.pn = w.n)\nSELECT * FROM \"#walk\" WHERE n = " << least_;
}

} // namespace

void write_walks(Splicer &out, const Repetition &repetition, std::span<const TokenRange> values, const Graph &graph,
                 const Tokens &tokens, const Dialect &dialect, std::set<std::size_t> &calls) {
    for (const Repetition::Steps *steps : {&repetition.first, &repetition.next}) {
        out << (steps == &repetition.first ? "WITH RECURSIVE \"#first\"" : ",\n\"#step\"") << " AS NOT MATERIALIZED (";
        for (const Join &join : steps->joins) {
            out << (&join == steps->joins.data() ? "" : "\nUNION ALL\n");
            calls.merge(write_step(out, join, steps->pattern, values, graph, tokens, dialect));
        }
        out << ")";
    }
    WalkWriter writer(out, repetition, values.size());
    repetition.is_shortest ? writer.write_shortest() : writer.write_all();
}

} // namespace trickle::core
