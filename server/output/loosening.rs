//! Keeps one tool whose schema no grammar can express from blocking a call to it, or to the others.

use std::sync::Arc;

use serde_json::json;

use super::{GrammarError, OutputFormat, OutputOptions, Tool, ToolChoice, schema};

/// Each is compiled by itself.
const MOST_TOOLS: usize = 512;

impl OutputFormat {
    /// The same with a looser schema for each tool that does not `compile`, and the names of those. First the keywords
    /// go that may be to blame, and then, if there are other tools to keep callable, the whole schema.
    pub(crate) fn loosened(
        &self,
        compile: impl Fn(&OutputFormat) -> Result<(), GrammarError>,
    ) -> Result<(Arc<OutputFormat>, Vec<String>), GrammarError> {
        let fails = |tool: &Tool| {
            let options = OutputOptions { tool_choice: ToolChoice::Required, ..OutputOptions::default() };
            match compile(&OutputFormat::of(self.syntax, self.start, vec![tool.clone()], options)) {
                Err(GrammarError::Unenforceable(_)) => Ok(true),
                other => other.map(|()| false),
            }
        };
        let is_held = |tool: &&mut Tool| match &self.options.tool_choice {
            ToolChoice::Auto => tool.strict,
            ToolChoice::Required => true,
            ToolChoice::Named(name) => *name == tool.name,
        };
        let has_others = self.tools.len() > 1 && !matches!(self.options.tool_choice, ToolChoice::Named(_));
        let (mut tools, mut names) = (self.tools.clone(), Vec::new());
        for tool in tools.iter_mut().filter(is_held).take(MOST_TOOLS) {
            if fails(tool)? {
                schema::loosen(&mut tool.parameters);
                if has_others && fails(tool)? {
                    tool.parameters = json!({});
                }
                names.push(tool.name.clone());
            }
        }
        Ok((OutputFormat::of(self.syntax, self.start, tools, self.options.clone()), names))
    }
}
