#include "core/graphs/graph_pattern.hpp"

#include <algorithm>
#include <charconv>

namespace trickle::core {

namespace {

constexpr int max_written_elements = 256;

class PatternParser {
  public:
    PatternParser(Tokens &in, const Graph &graph) : in_(in), graph_(graph) {}

    Pattern pattern() {
        in_.expect("match");
        do
            pattern_.paths.push_back(path());
        while (in_.accept(","));
        if (in_.accept("where"))
            pattern_.condition = in_.expect_expression("columns");
        in_.expect("columns");
        in_.expect("(");
        do
            pattern_.columns.push_back(column());
        while (in_.accept(","));
        in_.expect(")");
        return pattern_;
    }

  private:
    void refuse_if(bool is_refused, std::size_t token, const char *what, const char *hint) const {
        if (is_refused)
            in_.fail(token, "0A000", std::string(what) + " not supported in GRAPH_TABLE", hint);
    }

    void check_depth(int depth) const {
        if (depth > max_pattern_depth)
            in_.fail(in_.place, "54001", "the pattern is nested too deeply", "Use at most 32 levels of parentheses.");
    }

    Path path() {
        refuse_if(in_.is_name(in_.place) && in_.is(in_.place + 1, "="), in_.place, "path variables are",
                  "Collect what you need of a path with array_agg() over a quantified variable.");
        std::size_t token = in_.place;
        Path made{Path::Mode::Walk, {}, in_.accept("any")};
        if (made.is_shortest)
            in_.accept("shortest");
        refuse_if(in_.is_any_of(in_.place, {"all", "shortest"}), in_.place,
                  "path selectors other than ANY SHORTEST are",
                  "Select count() of a quantified edge, and compare it with its minimum outside.");
        constexpr std::string_view modes[] = {"walk", "trail", "acyclic", "simple"};
        if (auto mode = std::ranges::find_if(modes, [&](auto word) { return in_.accept(word); });
            mode != std::end(modes)) {
            made.mode = static_cast<Path::Mode>(mode - modes);
        }
        in_.accept("path") || in_.accept("paths");
        made.factors = factors(0);
        for (Factor &factor : made.factors)
            declare(factor, -1);
        mark_recursion(made, token);
        return made;
    }

    bool is_unbounded(const Factor &factor) const {
        return (factor.quantifier >= 0 && pattern_.quantifiers[factor.quantifier].most < 0) ||
               std::ranges::any_of(factor.parts, [&](const Factor &part) { return is_unbounded(part); });
    }

    void mark_recursion(const Path &path, std::size_t token) {
        if (!path.is_shortest &&
            std::ranges::none_of(path.factors, [&](const Factor &factor) { return is_unbounded(factor); }))
            return;
        refuse_if(path.is_shortest && path.mode != Path::Mode::Walk, token,
                  "TRAIL, ACYCLIC and SIMPLE under ANY SHORTEST are",
                  "Leave it out. A shortest walk between two vertices repeats none.");
        if (!path.is_shortest && path.mode == Path::Mode::Walk)
            in_.fail(token, "42601", "a quantifier with no upper bound could match walks without end",
                     "Begin the path with ANY SHORTEST, TRAIL, ACYCLIC or SIMPLE, or give a bound, as in {1,4}.");
        auto repeats = [](const Factor &factor) { return factor.kind != Factor::Kind::Vertex; };
        auto repeated = std::ranges::find_if(path.factors, repeats);
        refuse_if(std::ranges::count_if(path.factors, repeats) != 1 || repeated->quantifier < 0 ||
                      pattern_.quantifiers[repeated->quantifier].is_option,
                  token, "such paths with more or less than one quantified part are",
                  "Write it as in (a)-[e]->+(b), and go on in another path, as in (b)-[f]->(c).");
        pattern_.quantifiers[repeated->quantifier].is_recursive = true;
    }

    bool starts_factor(std::size_t token) const { return in_.is_any_of(token, {"(", "-", "<"}); }

    std::vector<Factor> factors(int depth) {
        check_depth(depth);
        if (!starts_factor(in_.place))
            in_.fail_expecting("a vertex, as in (a), or an edge, as in -[e]->");
        std::vector<Factor> all;
        while (starts_factor(in_.place))
            all.push_back(quantified(!in_.sees("(")                 ? edge()
                                     : starts_factor(in_.place + 1) ? sequence(depth)
                                                                    : vertex()));
        refuse_if(in_.sees("|"), in_.place, "alternative paths are", "Join two GRAPH_TABLE calls with UNION.");
        return all;
    }

    Factor start(Factor::Kind kind) {
        if (++factor_count_ > max_written_elements)
            in_.fail(in_.place, "54001", "the pattern is too long", "Join several GRAPH_TABLE calls.");
        Factor made{kind, in_.place};
        made.tables = tables_where([&](const Element &each) { return each.is_edge == (kind == Factor::Kind::Edge); });
        return made;
    }

    Factor sequence(int depth) {
        Factor made = start(Factor::Kind::Sequence);
        in_.expect("(");
        made.parts = factors(depth + 1);
        if (in_.accept("where"))
            made.condition = in_.expect_expression();
        in_.expect(")");
        return made;
    }

    Factor vertex() {
        Factor made = start(Factor::Kind::Vertex);
        in_.expect("(");
        fill(made);
        in_.expect(")");
        return require_tables(made);
    }

    Factor edge() {
        Factor made = start(Factor::Kind::Edge);
        bool points_left = in_.accept("<");
        in_.expect("-");
        if (in_.accept("[")) {
            fill(made);
            in_.expect("]");
            in_.expect("-");
        }
        if (in_.accept(">") != points_left)
            made.direction = points_left ? Factor::Direction::Left : Factor::Direction::Right;
        return require_tables(made);
    }

    Factor require_tables(const Factor &element) const {
        if (element.tables.none())
            in_.fail(element.token, "42704",
                     std::string("no ") + (element.kind == Factor::Kind::Edge ? "edge" : "vertex") +
                         " table of the graph has these labels",
                     "The view trickle.property_graphs shows the graph's definition.");
        return element;
    }

    void fill(Factor &element) {
        if (in_.is_name(in_.place) && !in_.sees("is") && !in_.sees("where")) {
            std::string name = in_.expect_name("a variable");
            if (pattern_.variable(name) < 0)
                pattern_.variables.push_back({name, element.kind == Factor::Kind::Edge, -1, {}});
            element.variable = pattern_.variable(name);
        }
        if (in_.accept("is") || in_.accept(":"))
            element.tables &= any_label(0);
        if (in_.accept("where"))
            element.condition = in_.expect_expression();
    }

    template <class Test>
    ElementSet tables_where(Test test) const {
        ElementSet found;
        for (std::size_t i = 0; i < graph_.elements.size(); i++)
            found[i] = test(graph_.elements[i]);
        return found;
    }

    ElementSet any_label(int depth) {
        ElementSet any;
        do {
            ElementSet all = label(depth);
            while (in_.accept("&"))
                all &= label(depth);
            any |= all;
        } while (in_.accept("|"));
        return any;
    }

    ElementSet label(int depth) {
        check_depth(depth);
        if (++label_count_ > max_graph_elements)
            in_.fail(in_.place, "54001", "the pattern names too many labels", "Give the tables a label in common.");
        if (in_.accept("%"))
            return ElementSet().set();
        if (in_.accept("!"))
            return ~label(depth + 1);
        if (in_.accept("(")) {
            ElementSet inner = any_label(depth + 1);
            in_.expect(")");
            return inner;
        }
        std::string name = in_.expect_name("a label");
        ElementSet found = tables_where([&](const Element &each) { return each.has_label(name); });
        if (found.none())
            in_.fail(in_.place - 1, "42704", "the graph has no label \"" + name + '"',
                     "The view trickle.property_graphs shows its definition.");
        return found;
    }

    /// Negative if there is none.
    int bound() {
        std::string_view digits = in_.text_of({in_.place, in_.place + 1});
        int value = max_repetitions + 1;
        if (in_.at_end() || std::from_chars(digits.begin(), digits.end(), value).ptr != digits.end())
            return -1;
        if (value > max_repetitions)
            in_.fail(in_.place, "54001", "a quantifier cannot be greater than 16",
                     "For longer paths leave out the upper bound, as in {2,}.");
        in_.place++;
        return value;
    }

    Factor quantified(Factor factor) {
        std::size_t token = in_.place;
        Quantifier bounds{0, -1};
        if (in_.accept("?")) {
            bounds = {0, 1, true};
        } else if (in_.accept("{")) {
            int least = bound();
            if (least < 0 && !in_.sees(","))
                in_.fail_expecting("a number");
            bounds = {std::max(least, 0), in_.accept(",") ? bound() : least};
            in_.expect("}");
        } else if (in_.accept("+")) {
            bounds.least = 1;
        } else if (!in_.accept("*")) {
            return factor;
        }
        if ((bounds.most >= 0 && bounds.most < std::max(bounds.least, 1)) || !has_edge(factor))
            in_.fail(token, "42601", "the quantifier repeats no edge",
                     "Put it after an edge or a path in parentheses, with an upper bound of at least 1 and the lower.");
        if (factor.kind == Factor::Kind::Edge)
            factor = {.kind = Factor::Kind::Sequence, .token = factor.token, .parts = {factor}};
        factor.quantifier = static_cast<int>(pattern_.quantifiers.size());
        pattern_.quantifiers.push_back(bounds);
        return factor;
    }

    static bool has_edge(const Factor &factor) {
        return factor.kind == Factor::Kind::Edge || std::ranges::any_of(factor.parts, has_edge);
    }

    /// Afterwards, since a quantifier follows what it repeats.
    void declare(const Factor &factor, int quantifier) {
        refuse_if(quantifier >= 0 && factor.quantifier >= 0, factor.token, "nested quantifiers are",
                  "Write out one of them.");
        for (const Factor &part : factor.parts)
            declare(part, std::max(quantifier, factor.quantifier));
        if (factor.variable < 0)
            return;
        Variable &variable = pattern_.variables[factor.variable];
        if (variable.tables.none())
            variable.quantifier = quantifier;
        if (variable.quantifier != quantifier || variable.is_edge != (factor.kind == Factor::Kind::Edge))
            in_.fail(factor.token, "42712", "variable \"" + variable.name + "\" is declared in two ways",
                     "A variable is a vertex or an edge, and is under one quantifier or none.");
        variable.tables |= factor.tables;
    }

    PatternColumn column() {
        TokenRange range = in_.expect_expression();
        std::size_t size = range.last - range.first, last = range.last - 1;
        bool is_named = size > 2 && in_.is(last - 1, "as");
        if (!is_named && (size != 3 || !in_.is(last - 1, ".")))
            in_.fail(range.first, "42601", "a column that is not a property needs a name", "Add AS and a name.");
        if (!is_named && in_.is(last, "*"))
            return {range, ""};
        in_.place = last;
        return {{range.first, range.last - (is_named ? 2 : 0)}, in_.expect_name("a column's name")};
    }

    Tokens &in_;
    const Graph &graph_;
    Pattern pattern_;
    int factor_count_ = 0;
    std::size_t label_count_ = 0;
};

} // namespace

int Pattern::variable(std::string_view name) const {
    auto found = std::ranges::find(variables, name, &Variable::name);
    return found == variables.end() ? -1 : static_cast<int>(found - variables.begin());
}

Pattern parse_pattern(Tokens &in, const Graph &graph) {
    return PatternParser(in, graph).pattern();
}

} // namespace trickle::core
