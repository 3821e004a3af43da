#include "core/graphs/body_uses.hpp"

#include "core/graphs/sql_tokens.hpp"

namespace trickle::core {

std::span<BodyUse> uses_in(std::string_view source, Memory &memory) {
    Tokens tokens(source, {nullptr});
    enum class Clause { Other, Select, From };
    // One for each open parenthesis.
    std::vector<Clause> clauses = {Clause::Other};
    std::vector<BodyUse> uses;
    bool expects_relation = false;
    for (std::size_t i = 0; tokens[i].kind != Token::Kind::End; i++) {
        auto add = [&](BodyUse::Kind kind) { uses.push_back({kind, keep_text(tokens.name(i) + '\0', memory).data()}); };
        if (tokens.is(i, "(")) {
            clauses.push_back(expects_relation ? Clause::From : Clause::Other);
            continue;
        }
        if (tokens.is_any_of(i, {"only", "."}) || tokens.is(i + 1, "."))
            continue;
        if (tokens.is(i, ")") && clauses.size() > 1)
            clauses.pop_back();
        else if (tokens.is_any_of(i, {"select", "perform", "where", "group", "order", "into", "loop", ";"}))
            clauses.back() = tokens.is_any_of(i, {"select", "perform", "into"}) ? Clause::Select : Clause::Other;
        else if (tokens.is(i, "from") && clauses.back() == Clause::Select && !tokens.is(i - 1, "distinct"))
            clauses.back() = Clause::From;
        else if (tokens.is_any_of(i,
                                  {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}))
            add(BodyUse::Kind::Clock);
        else if (tokens.is_name(i) && (expects_relation || tokens.is(i + 1, "(")))
            add(tokens.is(i + 1, "(") ? BodyUse::Kind::Function : BodyUse::Kind::Relation);
        expects_relation =
            tokens.is(i, "table") || (clauses.back() == Clause::From && tokens.is_any_of(i, {"from", "join", ","}));
    }
    return keep(uses, memory);
}

} // namespace trickle::core
