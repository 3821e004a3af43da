// Byte strings, one after the other, each behind its size.
#pragma once

#include "pg/values/values.hpp"

namespace trickle::pg {

class Packer {
  public:
    /// A view with no data stays one, and so can stand for a null.
    Packer &operator<<(std::string_view field) {
        auto size = field.data() ? static_cast<int32>(field.size()) : -1;
        appendBinaryStringInfo(out_, reinterpret_cast<const char *>(&size), sizeof size);
        if (!field.empty())
            append(out_, field);
        return *this;
    }
    Packer &operator<<(const char *string) { return *this << (string ? std::string_view(string) : std::string_view()); }
    Packer &operator<<(int64 number) {
        return *this << std::string_view(reinterpret_cast<const char *>(&number), sizeof number);
    }

    std::string_view bytes() const { return {out_->data, static_cast<std::size_t>(out_->len)}; }

  private:
    StringInfo out_ = makeStringInfo();
};

class Unpacker {
  public:
    explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

    bool at_end() const { return rest_.empty(); }
    std::string_view bytes() {
        auto size = value_in<int32>(take(sizeof(int32)));
        return size < 0 ? std::string_view() : take(size);
    }
    const char *string() {
        std::string_view field = bytes();
        return field.data() ? pnstrdup(field.data(), field.size()) : nullptr;
    }
    int64 number() { return value_in<int64>(bytes()); }

  private:
    std::string_view take(std::size_t size) {
        require(size <= rest_.size());
        return std::exchange(rest_, rest_.substr(size)).substr(0, size);
    }
    template <class T>
    static T value_in(std::string_view field) {
        require(field.size() == sizeof(T));
        T value;
        memcpy(&value, field.data(), sizeof value);
        return value;
    }
    static void require(bool is_sound) {
        if (!is_sound)
            ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED), errmsg("the stored state of a live query is damaged"),
                    errhint("Drop the live query, and create it again."));
    }

    std::string_view rest_;
};

} // namespace trickle::pg
