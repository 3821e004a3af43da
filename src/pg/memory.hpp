// Objects and arrays that live in memory contexts, and so need no destructor.
#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

/// Builds an object in the current memory context.
template <class T, class... Arguments>
T *make(Arguments &&...arguments) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= MAXIMUM_ALIGNOF);
    return new (palloc(sizeof(T))) T{std::forward<Arguments>(arguments)...};
}

/// Zeroed room for `count` values in the current memory context.
template <class T>
T *make_array(std::size_t count) {
    return static_cast<T *>(palloc_extended(count * sizeof(T), MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO));
}

/// A child of `parent`. `name` must be a literal.
inline MemoryContext make_context(const char *name, MemoryContext parent = CurrentMemoryContext) {
    return AllocSetContextCreateInternal(parent, name, ALLOCSET_DEFAULT_SIZES);
}

template <class Work>
auto in_context(MemoryContext context, Work &&work) {
    MemoryContext outer = MemoryContextSwitchTo(context);
    if constexpr (std::is_void_v<decltype(work())>) {
        work();
        MemoryContextSwitchTo(outer);
    } else {
        auto result = work();
        MemoryContextSwitchTo(outer);
        return result;
    }
}

/// A typed List: it stays in the context of its first element, and a copy shares the elements of the original,
/// so only one of the two may be kept if either grows. The standard containers all have destructors.
template <class T>
class Vector {
  public:
    Vector() = default;
    Vector(std::initializer_list<T> items) { append(items); }

    T &push_back(T item) {
        static_assert(std::is_trivially_copyable_v<T>);
        if (size_ == capacity_) {
            capacity_ = std::max(4, capacity_ * 2);
            Size bytes = capacity_ * sizeof(T); // NOLINT(bugprone-sizeof-expression): T may be a pointer
            items_ = static_cast<T *>(items_ ? repalloc(items_, bytes) : palloc(bytes));
        }
        return *new (&items_[size_++]) T(item);
    }
    template <class Range>
    void append(const Range &items) {
        for (const T &item : items)
            push_back(item);
    }
    /// Returns the item's index, adding it if it is new.
    int intern(const T &item) {
        if (!contains(item))
            push_back(item);
        return index_of(item);
    }
    void insert(int index, T item) {
        push_back(item);
        std::rotate(begin() + index, end() - 1, end());
    }
    void erase(int index) { size_ = std::move(begin() + index + 1, end(), begin() + index) - begin(); }
    template <class Predicate>
    void keep_if(Predicate is_kept) {
        size_ = std::remove_if(begin(), end(), [&](const T &item) { return !is_kept(item); }) - begin();
    }
    void sort_distinct() {
        std::sort(begin(), end());
        size_ = std::unique(begin(), end()) - begin();
    }
    void truncate(int size) { size_ = size; }

    /// `size()` if absent.
    int index_of(const T &item) const { return std::find(begin(), end(), item) - begin(); }
    bool contains(const T &item) const { return index_of(item) < size_; }
    Vector copy() const {
        Vector other;
        other.append(*this);
        return other;
    }

    int size() const { return size_; }
    bool empty() const { return size_ == 0; }
    T &operator[](int index) const { return items_[index]; }
    T &back() const { return items_[size_ - 1]; }
    T *begin() const { return items_; }
    T *end() const { return items_ + size_; }
    std::span<T> span() const { return {begin(), end()}; }

  private:
    T *items_ = nullptr;
    int size_ = 0;
    int capacity_ = 0;
};

} // namespace trickle::pg
