// Cutting SQL into tokens, just finely enough to find the parts of SQL/PGQ in it. The server parses the rest.
#pragma once

#include "core/error.hpp"

#include <string>
#include <string_view>
#include <vector>

namespace trickle::core {

inline constexpr std::size_t max_graph_text = std::size_t{1024} * 1024;
inline constexpr std::size_t max_name_size = 63;

/// What the server knows of its own SQL.
struct Dialect {
    bool (*is_keyword)(const char *word) noexcept;
    /// standard_conforming_strings is off.
    bool has_backslash_escapes = false;

    std::string quote(std::string_view name) const;
};

struct Token {
    /// A symbol is one character: operators are not put together.
    enum class Kind { Word, QuotedName, Literal, Symbol, End };
    Kind kind;
    std::size_t begin;
    std::size_t end;
};

/// The tokens from `first` up to, but without, `last`.
struct TokenRange {
    std::size_t first = 0;
    std::size_t last = 0;

    bool empty() const { return first == last; }
};

/// A text's tokens, and a place among them.
class Tokens {
  public:
    Tokens(std::string_view text, const Dialect &dialect);

    /// Any index past the last token gives the end.
    const Token &operator[](std::size_t index) const { return tokens_[std::min(index, tokens_.size() - 1)]; }
    std::string_view text() const { return text_; }
    std::string_view text_of(TokenRange range) const;

    /// `spelling` is a keyword in lower case, or one symbol.
    bool is(std::size_t index, std::string_view spelling) const;
    bool is_any_of(std::size_t index, std::initializer_list<std::string_view> spellings) const;
    bool is_name(std::size_t index) const;
    /// Folded to lower case, or with its quotes taken off.
    std::string name(std::size_t index) const;

    bool at_end() const { return (*this)[place].kind == Token::Kind::End; }
    bool sees(std::string_view spelling) const { return is(place, spelling); }
    bool accept(std::string_view spelling);
    void expect(std::string_view spelling);
    std::string expect_name(const char *what);
    TokenRange expect_qualified_name(const char *what);
    /// Up to a comma or a closing bracket that is not its own, or to `keyword` and an opening parenthesis.
    TokenRange expect_expression(std::string_view keyword = {});
    /// The index of the bracket that closes the one at this index.
    std::size_t closer_of(std::size_t opener) const;

    [[noreturn]] void fail(std::size_t index, const char *sqlstate, const std::string &message, const char *hint) const;
    [[noreturn]] void fail_expecting(const std::string &what) const;

    std::size_t place = 0;

  private:
    std::string_view text_;
    std::vector<Token> tokens_;
};

} // namespace trickle::core
