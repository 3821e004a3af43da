#include "core/graphs/sql_tokens.hpp"

#include <algorithm>

namespace trickle::core {

namespace {

char to_lower(char c) {
    return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
}

bool is_decimal(char c) {
    return c >= '0' && c <= '9';
}

/// No server encoding has an ASCII byte inside a character.
bool starts_word(char c) {
    return (to_lower(c) >= 'a' && to_lower(c) <= 'z') || c == '_' || static_cast<unsigned char>(c) >= 0x80;
}

class Scanner {
  public:
    Scanner(std::string_view text, const Dialect &dialect) : text_(text), dialect_(dialect) {}

    Token next() {
        skip_blanks();
        begin_ = at_;
        Token::Kind kind = at_ == text_.size() ? Token::Kind::End : scan();
        return {kind, begin_, at_};
    }

  private:
    char ahead(std::size_t distance = 0) const { return at_ + distance < text_.size() ? text_[at_ + distance] : '\0'; }

    [[noreturn]] void fail_unterminated(const char *what) const {
        throw Error("42601", std::string("unterminated ") + what, "Close it.", begin_ + 1);
    }

    void skip_blanks() {
        for (;;) {
            begin_ = at_;
            if (std::string_view(" \t\n\r\f\v").find(ahead()) != std::string_view::npos)
                at_++;
            else if (ahead() == '-' && ahead(1) == '-')
                at_ = std::min(text_.find_first_of("\n\r", at_), text_.size());
            else if (ahead() == '/' && ahead(1) == '*')
                skip_comment();
            else
                return;
        }
    }

    void skip_comment() {
        int depth = 0;
        do {
            if (at_ >= text_.size())
                fail_unterminated("comment");
            int step = ahead() == '/' && ahead(1) == '*' ? 1 : ahead() == '*' && ahead(1) == '/' ? -1 : 0;
            depth += step;
            at_ += step == 0 ? 1 : 2;
        } while (depth > 0);
    }

    void skip_quoted(bool has_escapes) {
        char quote = text_[at_++];
        while (ahead() != quote || ahead(1) == quote) {
            if (at_ >= text_.size())
                fail_unterminated(quote == '"' ? "quoted name" : "string");
            at_ += ahead() == quote || (has_escapes && ahead() == '\\') ? 2 : 1;
        }
        at_++;
    }

    /// A string that follows on another line goes on with the same escapes.
    void skip_string(bool has_escapes) {
        for (skip_quoted(has_escapes);; skip_quoted(has_escapes)) {
            Scanner after = *this;
            after.skip_blanks();
            if (after.ahead() != '\'')
                return;
            at_ = after.at_;
        }
    }

    bool skip_dollar_string() {
        std::size_t size = 1;
        while (starts_word(ahead(size)) || (size > 1 && is_decimal(ahead(size))))
            size++;
        if (ahead(size) != '$')
            return false;
        std::size_t end = text_.find(text_.substr(at_, size + 1), at_ + size + 1);
        if (end == std::string_view::npos)
            fail_unterminated("string");
        at_ = end + size + 1;
        return true;
    }

    Token::Kind scan() {
        char first = ahead();
        if (first == '"') {
            skip_quoted(false);
            return Token::Kind::QuotedName;
        }
        if (first == '\'' ||
            (ahead(1) == '\'' && std::string_view("ebxn").find(to_lower(first)) != std::string_view::npos)) {
            at_ += first != '\'';
            skip_string(to_lower(first) == 'e' || dialect_.has_backslash_escapes);
            return Token::Kind::Literal;
        }
        if (first == '$' && skip_dollar_string())
            return Token::Kind::Literal;
        at_++;
        if (!starts_word(first) && !is_decimal(first))
            return Token::Kind::Symbol;
        while (starts_word(ahead()) || is_decimal(ahead()) || ahead() == (is_decimal(first) ? '.' : '$'))
            at_++;
        return is_decimal(first) ? Token::Kind::Literal : Token::Kind::Word;
    }

    std::string_view text_;
    const Dialect &dialect_;
    std::size_t at_ = 0;
    std::size_t begin_ = 0;
};

} // namespace

std::string Dialect::quote(std::string_view name) const {
    auto is_plain = [](char c) { return (c >= 'a' && c <= 'z') || c == '_' || is_decimal(c); };
    std::string quoted(name);
    if (!name.empty() && !is_decimal(name[0]) && std::ranges::all_of(name, is_plain) && !is_keyword(quoted.c_str()))
        return quoted;
    quoted = '"';
    for (char c : name)
        quoted.append(c == '"' ? 2 : 1, c);
    return quoted + '"';
}

Tokens::Tokens(std::string_view text, const Dialect &dialect) : text_(text) {
    if (text.size() > max_graph_text)
        throw Error("54000", "a statement about a property graph cannot be longer than 1 MB",
                    "Move parts of it into views.");
    Scanner scanner(text, dialect);
    while (tokens_.emplace_back(scanner.next()).kind != Token::Kind::End)
        continue;
}

std::string_view Tokens::text_of(TokenRange range) const {
    std::size_t begin = (*this)[range.first].begin;
    return text_.substr(begin, range.empty() ? 0 : (*this)[range.last - 1].end - begin);
}

bool Tokens::is(std::size_t index, std::string_view spelling) const {
    Token::Kind kind = (*this)[index].kind;
    return (kind == Token::Kind::Word || kind == Token::Kind::Symbol) &&
           std::ranges::equal(text_of({index, index + 1}), spelling, {}, to_lower);
}

bool Tokens::is_any_of(std::size_t index, std::initializer_list<std::string_view> spellings) const {
    return std::ranges::any_of(spellings, [&](std::string_view spelling) { return is(index, spelling); });
}

bool Tokens::is_name(std::size_t index) const {
    return (*this)[index].kind == Token::Kind::Word || (*this)[index].kind == Token::Kind::QuotedName;
}

std::string Tokens::name(std::size_t index) const {
    std::string_view spelled = text_of({index, index + 1});
    std::string name;
    if ((*this)[index].kind != Token::Kind::QuotedName)
        std::ranges::transform(spelled, std::back_inserter(name), to_lower);
    else
        for (std::size_t i = 1; i + 1 < spelled.size(); i += spelled[i] == '"' ? 2 : 1)
            name += spelled[i];
    return name;
}

bool Tokens::accept(std::string_view spelling) {
    return sees(spelling) && (place++, true);
}

void Tokens::expect(std::string_view spelling) {
    if (accept(spelling))
        return;
    std::string shown;
    for (char c : spelling)
        shown += c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
    fail_expecting(spelling.size() == 1 ? '"' + shown + '"' : shown);
}

std::string Tokens::expect_name(const char *what) {
    if (!is_name(place) || name(place).empty())
        fail_expecting(what);
    if (name(place).size() > max_name_size)
        fail(place, "42622", "name is too long", "Use at most 63 bytes.");
    return name(place++);
}

TokenRange Tokens::expect_qualified_name(const char *what) {
    std::size_t first = place;
    for (expect_name(what); place - first < 5 && accept(".");)
        expect_name(what);
    return {first, place};
}

TokenRange Tokens::expect_expression(std::string_view keyword) {
    std::size_t first = place;
    auto is_at_keyword = [&] { return sees(keyword) && is(place + 1, "(") && !is(place - 1, "."); };
    while (!at_end() && !is_any_of(place, {",", ")", "]", ";"}) && !is_at_keyword())
        place = (sees("(") || sees("[") ? closer_of(place) : place) + 1;
    if (place == first)
        fail_expecting("an expression");
    return {first, place};
}

std::size_t Tokens::closer_of(std::size_t opener) const {
    std::vector<std::size_t> open;
    for (std::size_t i = opener; (*this)[i].kind != Token::Kind::End && !is(i, ";"); i++) {
        if (is(i, "(") || is(i, "["))
            open.push_back(i);
        else if (is(i, is(open.back(), "(") ? ")" : "]"))
            open.pop_back();
        else if (is(i, ")") || is(i, "]"))
            break;
        if (open.empty())
            return i;
    }
    fail(open.back(), "42601", "bracket is not closed", "Close each ( with ) and each [ with ].");
}

void Tokens::fail(std::size_t index, const char *sqlstate, const std::string &message, const char *hint) const {
    throw Error(sqlstate, message, hint, (*this)[index].begin + 1);
}

void Tokens::fail_expecting(const std::string &what) const {
    std::string_view found = text_of({place, place + 1});
    // Cutting a long one short could split a character.
    std::string where = at_end()                       ? " at end of input"
                        : found.size() > max_name_size ? ""
                                                       : " at or near \"" + std::string(found) + '"';
    fail(place, "42601", "syntax error" + where + ": expected " + what, "The manual's page on graphs has the grammar.");
}

} // namespace trickle::core
