# Builds the unit tests in the current folder. No server header is on the include path, so src/core cannot use one.
SOURCES = $(wildcard $(ROOT)/src/core/*.cpp $(ROOT)/test/unit/*.cpp)
OBJECTS = $(SOURCES:$(ROOT)/%.cpp=%.o)
FLAGS := $(shell $(ROOT)/scripts/make-variable PG_CPPFLAGS) $(shell $(ROOT)/scripts/make-variable PG_CXXFLAGS)
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all

unit-tests: $(OBJECTS)
	$(CXX) $(SANITIZERS) -o $@ $^ -lgmock -lgtest -lgtest_main -pthread

$(OBJECTS): %.o: $(ROOT)/%.cpp
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(SANITIZERS) -g -Wall -D_GLIBCXX_ASSERTIONS -c -o $@ $<

-include $(OBJECTS:.o=.d)
