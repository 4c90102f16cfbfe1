// Colours for one line at a time. A group's name is its class in report.css.

const STRING = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/.source;
const NUMBER = /\b(?:0x[\da-fA-F]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)\b/.source;

function grammar(rules) {
  const groups = Object.entries(rules).map(([name, rule]) => `(?<${name}>${rule.source ?? rule})`);
  return new RegExp(groups.join("|"), "g");
}

const GRAMMARS = {
  ir: grammar({
    comment: /\/\/.*|\bloc\((?:[^()]|\([^()]*\))*\)|^#loc.*/,
    op: /"?\b(?:stablehlo|chlo|sdy|ttir|ttnn|ttcore|func|aten|prims)\.[\w.]+"?(?=[ (]|$)|\b(?:module|return|call)\b/,
    string: STRING,
    value: /[%@][\w.$#-]+/,
    type: /\b(?:tensor|memref|tuple)<(?:[^<>]|<[^<>]*>)*>|[#!][\w.]+|\b(?:bf|f|[su]?i)\d+\b/,
    number: NUMBER,
  }),
  script: grammar({
    comment: /#.*/,
    string: STRING,
    keyword:
      /\b(?:and|as|assert|class|def|elif|else|except|for|from|if|import|in|is|lambda|not|or|raise|return|try|while|with|yield)\b/,
    value: /\b(?:self|None|True|False)\b/,
    number: NUMBER,
  }),
  text: grammar({
    op: /^(?:===|---|#+) .*/,
    error: /\b(?:TT_FATAL|TT_THROW|\w*Error|error|critical|failed)\b/,
  }),
};

// The rest of a longer line, usually a constant's bytes, stays plain.
const LONGEST_COLOURED = 2000;

function highlight(line, language) {
  const parts = [];
  let end = 0;
  for (const match of line.slice(0, LONGEST_COLOURED).matchAll(GRAMMARS[language])) {
    const [name] = Object.entries(match.groups).find(([, text]) => text !== undefined);
    parts.push(line.slice(end, match.index), el(`span.t-${name}`, match[0]));
    end = match.index + match[0].length;
  }
  return [parts, line.slice(end)];
}
