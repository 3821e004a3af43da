#include "core/graphs/graph_joins.hpp"

#include <algorithm>
#include <utility>

namespace trickle::core {

namespace {

/// Choices that lead nowhere count too, so that no pattern takes long to refuse.
constexpr long max_steps = 2'000'000;

/// By quantifier. Null for one that is not recursive, or that nothing matches.
using Repetitions = std::vector<std::shared_ptr<const Repetition>>;

/// A pattern with its quantifiers written out. Vertices that stand side by side, and all uses of a variable, are one
/// slot.
class Unrolled {
  public:
    struct Slot {
        ElementSet tables;
        std::size_t token;
        /// Its own index, unless it was found to be another.
        int same_as;
    };
    struct Step {
        int left;
        int edge;
        int right;
        Factor::Direction direction;
    };

    Unrolled(const Pattern &pattern, const ElementSet &vertex_tables, const std::vector<int> &repetitions,
             const Repetitions &recursive, const Graph &graph)
        : vertex_tables_(vertex_tables), recursive_(recursive), graph_(graph) {
        join.repetitions = repetitions;
        for (const Path &path : pattern.paths) {
            std::size_t first_step = steps.size();
            here_ = add_slot(vertex_tables_, path.factors[0].token);
            for (const Factor &factor : path.factors)
                add(factor, -1, 0);
            keep_apart(path.mode, std::span(steps).subspan(first_step));
        }
    }

    int slot(int index) const { return slots[index].same_as == index ? index : slot(slots[index].same_as); }

    std::vector<Slot> slots;
    std::vector<Step> steps;
    /// So far its numbers are those of slots.
    Join join;

  private:
    int add_slot(const ElementSet &tables, std::size_t token) {
        return slots.emplace_back(Slot{tables, token, static_cast<int>(slots.size())}).same_as;
    }

    void merge(int a, int b) {
        auto [first, second] = std::minmax({slot(a), slot(b)});
        slots[first].tables &= slots[second].tables;
        slots[second].same_as = first;
    }

    void add(const Factor &factor, int quantifier, int repetition) {
        if (factor.quantifier >= 0 && recursive_[factor.quantifier] && join.repetitions[factor.quantifier] > 0)
            return add_walk(recursive_[factor.quantifier], factor.token);
        if (factor.quantifier >= 0 && quantifier < 0) {
            for (int i = 0; i < join.repetitions[factor.quantifier]; i++)
                add(factor, factor.quantifier, i);
            return;
        }
        if (!factor.condition.empty())
            join.conditions.push_back({factor.condition, quantifier, repetition});
        for (const Factor &part : factor.parts)
            add(part, quantifier, repetition);
        if (factor.kind == Factor::Kind::Sequence)
            return;
        int own = add_slot(factor.tables, factor.token);
        if (factor.variable >= 0)
            merge(join.bindings.emplace(std::pair(factor.variable, repetition), own).first->second, own);
        if (factor.kind == Factor::Kind::Vertex)
            merge(here_, own);
        else
            here_ =
                steps.emplace_back(Step{here_, own, add_slot(vertex_tables_, factor.token), factor.direction}).right;
    }

    void add_walk(const std::shared_ptr<const Repetition> &repetition, std::size_t token) {
        ElementSet table = ElementSet().set(repetition->vertices - graph_.elements.data());
        merge(here_, add_slot(table, token));
        const Join::Walk &walk = join.walks.emplace_back(Join::Walk{here_, add_slot(table, token), repetition});
        here_ = walk.destination;
        // The shortest from a vertex to itself has no edge.
        if (repetition->is_shortest && repetition->bounds.least == 0)
            join.distinct.emplace_back(walk.source, walk.destination);
    }

    void keep_apart(Path::Mode mode, std::span<const Step> path) {
        for (std::size_t i = 0; i < std::min(path.size(), max_join_size) && mode != Path::Mode::Walk; i++)
            for (std::size_t j = 0; j <= i; j++) {
                if (mode == Path::Mode::Trail && j < i)
                    join.distinct.emplace_back(path[j].edge, path[i].edge);
                else if (mode == Path::Mode::Acyclic || (mode == Path::Mode::Simple && (j > 0 || i + 1 < path.size())))
                    join.distinct.emplace_back(path[j].left, path[i].right);
            }
    }

    const ElementSet &vertex_tables_;
    const Repetitions &recursive_;
    const Graph &graph_;
    int here_ = 0;
};

class Expansion {
  public:
    Expansion(const Pattern &pattern, const Graph &graph, const Tokens &tokens)
        : pattern_(pattern), graph_(graph), tokens_(tokens) {
        for (std::size_t i = 0; i < graph.elements.size(); i++) {
            const Element &table = graph.elements[i];
            auto index_of = [&](const Endpoint &end) {
                return table.is_edge ? static_cast<int>(graph.element(end.vertex.text) - graph.elements.data()) : -1;
            };
            vertex_tables_[i] = !table.is_edge;
            ends_.emplace_back(index_of(table.source), index_of(table.destination));
        }
        recursive_.resize(pattern.quantifiers.size());
        for (const Path &path : pattern.paths)
            for (const Factor &factor : path.factors)
                if (factor.quantifier >= 0 && pattern.quantifiers[factor.quantifier].is_recursive)
                    recursive_[factor.quantifier] = repetition_of(path, factor);
    }

    void choose_repetitions(std::vector<int> repetitions) {
        if (repetitions.size() < pattern_.quantifiers.size()) {
            Quantifier bounds = pattern_.quantifiers[repetitions.size()];
            // Then one stands for any number.
            if (bounds.is_recursive)
                bounds = {std::min(bounds.least, 1), recursive_[repetitions.size()] ? 1 : 0};
            for (repetitions.push_back(bounds.least); repetitions.back() <= bounds.most; repetitions.back()++)
                choose_repetitions(repetitions);
            return;
        }
        Unrolled unrolled(pattern_, vertex_tables_, repetitions, recursive_, graph_);
        spend(20 * unrolled.slots.size());
        std::size_t size = 0;
        for (int i = 0; i < std::ssize(unrolled.slots); i++)
            size += unrolled.slot(i) == i;
        if (std::max(size, unrolled.steps.size()) > max_join_size)
            refuse("a match of the pattern can have more than 64 vertices and edges");
        choose_edges(unrolled, std::vector<int>(unrolled.slots.size(), -1), {});
    }

    std::vector<Join> joins;

  private:
    /// The index of a table for each slot; negative while it is open.
    using Choice = std::vector<int>;

    [[noreturn]] void refuse(const char *message) const {
        tokens_.fail(pattern_.paths[0].factors[0].token, "54001", message,
                     "Give its elements labels and its edges directions, or lower its quantifiers.");
    }

    bool reads_only(TokenRange condition, int variable) const {
        for (std::size_t token = condition.first; token < condition.last; token++)
            if (int named =
                    tokens_.is_name(token) && tokens_.is(token + 1, ".") ? pattern_.variable(tokens_.name(token)) : -1;
                named >= 0 && named != variable)
                return false;
        return true;
    }

    /// One repetition of the factor, after these vertices.
    Repetition::Steps steps_of(const Path &path, Factor factor, std::vector<Factor> before) const {
        Pattern pattern = {.variables = pattern_.variables};
        for (Variable &variable : pattern.variables)
            variable.is_hidden = std::exchange(variable.quantifier, -1) != factor.quantifier;
        for (Factor &vertex : before) {
            vertex.condition = reads_only(vertex.condition, vertex.variable) ? vertex.condition : TokenRange{};
            if (vertex.variable >= 0)
                pattern.variables[vertex.variable].is_hidden = false;
        }
        auto end = [&](const char *name) {
            pattern.variables.push_back({name, false, -1, vertex_tables_, true});
            return Factor{Factor::Kind::Vertex, factor.token, static_cast<int>(pattern.variables.size()) - 1,
                          vertex_tables_};
        };
        factor.quantifier = -1;
        before.insert(before.end(), {end("#from"), factor, end("#to")});
        pattern.paths = {{path.mode, before}};
        return {pattern, joins_of(pattern, graph_, tokens_)};
    }

    std::shared_ptr<const Repetition> repetition_of(const Path &path, const Factor &factor) const {
        Repetition made{factor.quantifier, pattern_.quantifiers[factor.quantifier], path.mode, path.is_shortest};
        made.first = steps_of(path, factor, {path.factors.data(), &factor});
        made.next = steps_of(path, factor, {});
        int variables = static_cast<int>(made.next.pattern.variables.size());
        for (const Join &join : made.next.joins)
            for (int end : {variables - 2, variables - 1})
                if (const Element *table = join.items[join.bindings.at({end, 0})].table; made.vertices == nullptr)
                    made.vertices = table;
                else if (table != made.vertices)
                    tokens_.fail(factor.token, "0A000",
                                 "what such a quantifier repeats must begin and end in one vertex table",
                                 "Give its edges labels that lead from that table to itself.");
        return made.first.joins.empty() ? nullptr : std::make_shared<const Repetition>(std::move(made));
    }

    void spend(std::size_t steps) {
        if ((steps_ += static_cast<long>(steps)) > max_steps)
            refuse("the pattern can be read in too many ways");
    }

    static bool choose(const Unrolled &unrolled, Choice &choice, int slot, int table) {
        int &chosen = choice[unrolled.slot(slot)];
        bool fits = unrolled.slots[unrolled.slot(slot)].tables[table] && (chosen < 0 || chosen == table);
        chosen = table;
        return fits;
    }

    /// `leftward` has an entry for each step that has its table.
    void choose_edges(const Unrolled &unrolled, const Choice &choice, const std::vector<bool> &leftward) {
        if (leftward.size() == unrolled.steps.size())
            return choose_vertices(unrolled, choice, leftward);
        const Unrolled::Step &step = unrolled.steps[leftward.size()];
        spend(ends_.size());
        for (int table = 0; table < std::ssize(ends_); table++)
            for (bool is_leftward : {false, true}) {
                if (!unrolled.slots[unrolled.slot(step.edge)].tables[table] ||
                    step.direction == (is_leftward ? Factor::Direction::Right : Factor::Direction::Left))
                    continue;
                Choice next = choice;
                spend(next.size() / 16);
                if (choose(unrolled, next, step.edge, table) &&
                    choose(unrolled, next, is_leftward ? step.right : step.left, ends_[table].first) &&
                    choose(unrolled, next, is_leftward ? step.left : step.right, ends_[table].second)) {
                    std::vector<bool> longer = leftward;
                    longer.push_back(is_leftward);
                    choose_edges(unrolled, next, longer);
                }
            }
    }

    /// For those that no edge has decided.
    void choose_vertices(const Unrolled &unrolled, Choice choice, const std::vector<bool> &leftward) {
        spend(choice.size() + ends_.size());
        for (int slot = 0; slot < std::ssize(choice); slot++)
            if (unrolled.slot(slot) == slot && choice[slot] < 0) {
                for (choice[slot] = 0; choice[slot] < std::ssize(ends_); choice[slot]++)
                    if (unrolled.slots[slot].tables[choice[slot]])
                        choose_vertices(unrolled, choice, leftward);
                return;
            }
        if (joins.size() == max_joins)
            refuse("the pattern stands for more than 256 joins");
        joins.push_back(join_for(unrolled, choice, leftward));
    }

    Join join_for(const Unrolled &unrolled, const Choice &choice, const std::vector<bool> &leftward) const {
        Join join = unrolled.join;
        std::vector<int> item;
        for (int slot = 0; slot < std::ssize(choice); slot++) {
            bool is_own = unrolled.slot(slot) == slot;
            item.push_back(is_own ? static_cast<int>(join.items.size()) : item[unrolled.slot(slot)]);
            if (is_own)
                join.items.push_back({&graph_.elements[choice[slot]], unrolled.slots[slot].token});
        }
        for (auto &[variable, slot] : join.bindings)
            slot = item[slot];
        for (std::size_t i = 0; i < leftward.size(); i++) {
            auto [left, edge, right, direction] = unrolled.steps[i];
            join.hops.push_back({item[leftward[i] ? right : left], item[edge], item[leftward[i] ? left : right]});
            // A loop would match once in each direction.
            if (leftward[i] && direction == Factor::Direction::Any)
                join.distinct.emplace_back(left, right);
        }
        for (Join::Walk &walk : join.walks)
            std::tie(walk.source, walk.destination) = std::pair(item[walk.source], item[walk.destination]);
        for (auto &[a, b] : join.distinct)
            std::tie(a, b) = std::pair(item[a], item[b]);
        std::erase_if(join.distinct,
                      [&](auto pair) { return join.items[pair.first].table != join.items[pair.second].table; });
        return join;
    }

    const Pattern &pattern_;
    const Graph &graph_;
    const Tokens &tokens_;
    ElementSet vertex_tables_;
    Repetitions recursive_;
    /// By table: the indexes of its source and its destination.
    std::vector<std::pair<int, int>> ends_;
    long steps_ = 0;
};

} // namespace

std::vector<Join> joins_of(const Pattern &pattern, const Graph &graph, const Tokens &tokens) {
    Expansion expansion(pattern, graph, tokens);
    expansion.choose_repetitions({});
    return std::move(expansion.joins);
}

} // namespace trickle::core
