// From a user's text to a query tree, with errors that point into that text.
#pragma once

#include "core/graphs/graph_query.hpp"
#include "pg/trees/nodes.hpp"
#include "pg/values/values.hpp"

namespace trickle::pgq {

core::Dialect dialect();

inline char *c_string(std::string_view text) {
    return pnstrdup(text.data(), text.size());
}

/// While one is active, the position of an error is shown in `source` rather than in the call that passed it.
class ErrorPlace {
  public:
    /// Until end(); after an error the server forgets it. Positions are bytes of the source, as the core gives them.
    void begin(const char *source);
    void end() const { error_context_stack = callback_.previous; }

    /// From now on, an error with no position is about this piece of the source.
    void blame(const core::Text &piece) { blamed_ = static_cast<int>(piece.offset) + 1; }
    void blame_nothing() { blamed_ = 0; }
    /// Calls `work(text)`, whose positions are characters of that text, as the server's parser gives them.
    template <class Work>
    void within(const core::SplicedSql &sql, Work work) {
        sql_ = &sql;
        work(c_string(sql.text));
        sql_ = nullptr;
    }

  private:
    static void place_error(void *self);

    ErrorContextCallback callback_ = {};
    const char *source_ = nullptr;
    const core::SplicedSql *sql_ = nullptr;
    int blamed_ = 0;
};

/// The types of $1, $2 and so on, as a query's use of them decides.
struct ParameterTypes {
    Oid *types = nullptr;
    int count = 0;
};

struct Analyzed {
    /// Null unless the text is a single SELECT.
    Query *query;
    std::span<core::GraphTable> graph_tables;
};

/// The query may have parameters only if there is a place for their types.
Analyzed analyze(const char *text, ParameterTypes *parameters = nullptr);

} // namespace trickle::pgq
